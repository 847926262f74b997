"""Refuses what would not fit in memory, before it is allocated."""

from __future__ import annotations

import psutil

from .errors import require


def require_memory(size: int) -> None:
    free = psutil.virtual_memory().available
    fault = f"Replay needs {size / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB is free. Lower --buffer-size."
    require(size <= free, fault, "buffer_size")
