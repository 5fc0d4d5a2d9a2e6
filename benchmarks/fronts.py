"""One call of ours, spelt for each interface as a whole process."""

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FRONTS = ("command", "python", "flow")
FLOWS = ("run", "fit", "reprocess")

_PYTHON = """
import json, sys
import impute_dask as imp
command, places, options = json.loads(sys.argv[1])
getattr(imp, command)(*places, **options)
"""


@dataclass(frozen=True)
class Call:
    command: str = "run"
    options: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The method's own options."""

    def spelt(self, front: str, places: Sequence[Path]) -> list[object]:
        if front == "python":
            call = [self.command, places, {**self.options, **self.settings}]
            return [sys.executable, "-c", _PYTHON, json.dumps(call, default=str)]
        words = [sys.executable, "-m", "impute_dask", self.command, *places]
        for name, given in self.options.items():
            for value in given if isinstance(given, list) else [given]:
                words += [f"--{name.replace('_', '-')}", value]
        for name, value in self.settings.items():
            words += ["--set", f"{name}={value if isinstance(value, str) else json.dumps(value)}"]
        return words + ["--prefect"] * (front == "flow")


def run(method: str, settings: Mapping[str, Any] | None = None, **options: Any) -> Call:
    return Call("run", {"method": method, **options}, settings or {})


@contextmanager
def prefect_server(home: Path) -> Iterator[None]:
    """A running server for the flows to report to, as in daily use."""
    os.environ["PREFECT_HOME"] = str(home)
    from impute_dask.orchestration import server  # it turns telemetry off, so it comes first

    with server.connected():
        settings = server.get_current_settings().api
        os.environ["PREFECT_API_URL"] = settings.url
        os.environ["PREFECT_API_AUTH_STRING"] = settings.auth_string.get_secret_value()
        yield
