"""The peers aren't installed here, so these tests go as far as their first import."""

import runpy

import pytest
from harness import ROOT


@pytest.mark.parametrize(
    ("released", "current", "library"),
    [("peer_baselines", "stable_baselines", "stable_baselines3"), ("peer_rejax", "rejax_ppo", "rejax")],
)
def test_a_peers_released_name_leads_to_it_with_the_same_dependencies(released, current, library):
    paths = [ROOT / f"benchmark/{released}.py", ROOT / f"benchmark/peers/{current}.py"]
    released_header, current_header = (path.read_text("utf-8").partition('"""')[0] for path in paths)
    assert released_header == current_header
    with pytest.raises(ModuleNotFoundError, match=library):
        runpy.run_path(str(paths[0]))
