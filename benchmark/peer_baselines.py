# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py==0.12.1",
#     "gymnasium[mujoco]==1.4.0",
#     "opencv-python-headless==5.1.0.95",
#     "sbx-rl==0.28.0",
#     "stable-baselines3==2.9.2",
# ]
# ///
"""Another name for peers/stable_baselines.py. uv reads dependencies only from the file that it is given."""

import runpy
from pathlib import Path

# By its path, because plainrl is not installed in the environment that uv makes for a peer.
globals().update(runpy.run_path(str(Path(__file__).parent / "peers" / "stable_baselines.py"), run_name=__name__))
