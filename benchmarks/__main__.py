"""Runs a suite, and prints its times, peak memory, errors and ratios as a Markdown table."""

import argparse
import compileall
import pkgutil
from importlib import import_module
from pathlib import Path

import impute_dask
from benchmarks import suites
from benchmarks.bench import Bench, print_table

names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("suite", nargs="?", default="headline", choices=names)
parser.add_argument("--only", default="", help="the rows whose name contains this, or this|that")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--folder", type=Path, default=Path(__file__).parent / "data")
options = parser.parse_args()

compileall.compile_dir(Path(impute_dask.__file__).parent, quiet=1)
suite = import_module(f"benchmarks.suites.{options.suite}")
with Bench(options.folder.resolve(), options.seed, options.repeats, options.only) as bench:
    print_table(suite.HEADER, suite.rows(bench))
