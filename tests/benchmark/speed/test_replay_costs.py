"""The measure of replay's memory."""

import subprocess
import sys

import pytest


def test_replay_grows_by_the_pixels_of_one_image_a_step():
    code = "from plainrl.benchmark.speed.replay_costs import image_gigabytes; print(image_gigabytes(5000, (3, 96, 96)))"
    gigabytes = float(subprocess.check_output([sys.executable, "-c", code]))  # A new process has no freed memory.
    assert gigabytes == pytest.approx(5000 * 3 * 96 * 96 / 1e9, rel=0.2)
