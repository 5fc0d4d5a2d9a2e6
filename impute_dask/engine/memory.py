"""Memory sizes and budgets."""

import re
from functools import cache
from pathlib import Path

import psutil

from impute_dask.errors import InputError

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def parse_size(size: str | int) -> int:
    """Bytes, from text such as 2GB or 1.5 GiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i)?)?b?", str(size).strip().lower())
    if match is None or float(match[1]) < (1e-3 if match[2] else 1e6):  # a forgotten unit
        raise InputError(f"--memory-limit {size}: write a size such as 2GB or 512MiB.")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def spell_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


@cache
def machine_memory() -> int:
    """What this machine has, or its container allows."""
    allowed = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"
    total = psutil.virtual_memory().total
    return min(total, int(allowed)) if allowed.isdigit() else total


def refuse(need: int, budget: int) -> None:
    if need > budget:
        raise InputError(
            f"This run needs about {spell_size(need)} of memory for each worker, and the budget "
            f"is {spell_size(budget)}. Raise --memory-limit, use fewer workers or threads, or "
            "choose a lighter method; --dry-run shows the plan."
        )
