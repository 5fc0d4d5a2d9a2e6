import sys
from importlib import import_module
from pathlib import Path

module, _, function = sys.argv[1].partition(":")
getattr(import_module(f"benchmarks.peers.{module}"), function)(*map(Path, sys.argv[2:]))
