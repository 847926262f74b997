"""The peers are not among the project's dependencies, so these tests go only as far as importing them."""

import runpy
import sys

import pytest
from harness import ROOT


@pytest.mark.parametrize(
    ("released", "current", "library"),
    [("peer_baselines", "stable_baselines", "stable_baselines3"), ("peer_rejax", "rejax_ppo", "rejax")],
)
def test_a_peers_released_name_leads_to_it_with_the_same_dependencies(released, current, library, monkeypatch):
    paths = [ROOT / f"benchmark/{released}.py", ROOT / f"benchmark/peers/{current}.py"]
    released_header, current_header = (path.read_text("utf-8").partition('"""')[0] for path in paths)
    assert released_header == current_header
    monkeypatch.setitem(sys.modules, library, None)  # Even if it is installed, importing it now fails.
    with pytest.raises(ModuleNotFoundError, match=library):
        runpy.run_path(str(paths[0]))
