# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "gymnax==0.0.9",
#     "rejax==0.1.3",
# ]
# ///
"""Another name for peers/rejax_ppo.py. uv reads dependencies only from the file that it is given."""

import runpy
from pathlib import Path

# By its path, because plainrl is not installed in the environment that uv makes for a peer.
globals().update(runpy.run_path(str(Path(__file__).parent / "peers" / "rejax_ppo.py"), run_name=__name__))
