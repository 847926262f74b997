"""What the sweep and the report both know about the folders they share."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

JOB = "job.json"  # A run's names as the suite spelt them. It is there before the run starts.
LOG = "log.txt"
FAILURE = "exit-status.txt"  # There only while the run's latest start has ended in failure.
REPORT = "report"
# Windows keeps all but the first for devices.
RESERVED = re.compile(rf"{REPORT}|(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def folder_name(name: str) -> str:
    """A name that is legal everywhere. One that had to change gets a hash, so two can't become one."""
    safe = re.sub(r"[^\w.-]", "_", name)[:60].strip(".").lstrip("-")
    if safe and safe == name and not RESERVED.fullmatch(safe):
        return safe
    return f"{safe.replace('.', '_')}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(content)
    partial.replace(path)


def log_tail(folder: Path, count: int) -> list[str]:
    """The log's last lines. Each redrawing of the progress bar counts as one."""
    if not (folder / LOG).exists():
        return []
    with (folder / LOG).open("rb") as file:
        file.seek(max(0, (folder / LOG).stat().st_size - 4096))
        return [line for line in file.read().decode(errors="replace").splitlines() if line.strip()][-count:]
