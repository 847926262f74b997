"""Reads the TensorBoard files of a run."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event

# Other writers, such as torch's SummaryWriter, add the host's name after the time.
OWN_FILE = re.compile(r"events\.out\.tfevents\.[0-9]+")
RETURN_TAG = "charts/episodic_return"
STEP, SECONDS, RETURN = range(3)  # The columns of `read_episodes`.
# A record is its length and that length's checksum, then the event, then the event's checksum.
HEADER_BYTES = 12
FOOTER_BYTES = 4


def event_files(folder: Path) -> list[Path]:
    """One for each start of the run, oldest first."""
    return sorted(path for path in folder.glob("events.*") if OWN_FILE.fullmatch(path.name))


def records(path: Path, offset: int = 0) -> Iterator[bytes]:
    """The whole records from `offset` on. TensorBoard's reader checks sums in Python, which is many times slower."""
    with path.open("rb") as file:
        file.seek(offset)
        content = file.read()
    position = 0
    while position + HEADER_BYTES <= len(content):
        (length,) = struct.unpack_from("<Q", content, position)
        start = position + HEADER_BYTES
        position = start + length + FOOTER_BYTES
        if length == 0 or position > len(content):  # Still being written, or cut short by a kill.
            return
        yield content[start : start + length]


def read_episodes(folder: Path) -> np.ndarray:
    """The step, the seconds and the return at each training episode's end. Time between starts is left out."""
    rows = []
    seconds = 0.0
    for path in event_files(folder):
        origin = None  # When the run would have begun, had it never been stopped.
        for record in records(path):
            event = Event.FromString(record)
            if origin is None:
                origin = event.wall_time - seconds
            seconds = event.wall_time - origin
            for scalar in event.summary.value:
                if scalar.tag == RETURN_TAG:
                    rows.append((event.step, seconds, scalar.simple_value))
    return np.array(rows).reshape(-1, 3)
