"""What driver and scheduler spend as the splits grow: python -m benchmarks.driver [SPLITS]...

The cluster has many small worker processes. Each file is tiny, but is made a split and a task of
its own, so the driver has the work that it would have with full ones.
"""

import argparse
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
from distributed import Client

from benchmarks import workloads
from benchmarks.bench import print_table

HEADER = "Method | Splits: | Tasks: | MB moved: | Driver CPU s: | Driver MB: | Scheduler CPU s:"

ROWS_PER_FILE, FILES_PER_DAY, DISTINCT_FILES = 100, 100, 100
LOOPBACK = "127.0.0.1"

DRIVER = """
import json, resource, sys, time
import impute_dask as imp
from impute_dask.storage.reading import dataset

dataset.TASK_FILES = 1
source, output, method, scheduler = sys.argv[1:]
imp.run(source, output, method=method, scheduler=scheduler)
print(json.dumps([time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3]))
"""


def lay_out(folder: Path, splits: int) -> Path:
    """Daily partitions of links to a few files."""
    rows = DISTINCT_FILES * ROWS_PER_FILE
    workloads.make(workloads.GENERATORS["numeric"], rows, folder, 0, ROWS_PER_FILE)
    files = sorted((folder / "input").iterdir())
    for i in range(splits):
        day = folder / "days" / f"day={i // FILES_PER_DAY}"
        day.mkdir(parents=True, exist_ok=True)
        os.link(files[i % len(files)], day / f"part-{i}.parquet")
    return folder / "days"


def start_cluster(stack: ExitStack, folder: Path, workers: int) -> tuple[Client, psutil.Process]:
    def start(*arguments: str) -> psutil.Process:
        common = ["--host", LOOPBACK, "--scheduler-file", folder / "scheduler.json"]
        common += ["--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
        command = [sys.executable, "-m", "dask", *arguments, *common]
        process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        stack.callback(process.kill)
        return psutil.Process(process.pid)

    scheduler = start("scheduler", "--port", "0")
    for _ in range(workers):
        start("worker", "--nthreads", "1", "--no-nanny", "--memory-limit", "2GB")
    client = stack.enter_context(Client(scheduler_file=folder / "scheduler.json"))
    client.wait_for_workers(workers)
    return client, scheduler


def measure(method: str, splits: int, workers: int) -> list[str]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        source = lay_out(folder, splits)
        client, scheduler = start_cluster(stack, folder, workers)

        def counters() -> tuple[float, ...]:
            tasks = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
            moved = psutil.net_io_counters(pernic=True)["lo"].bytes_sent / 1e6
            return tasks, moved, sum(scheduler.cpu_times()[:2])

        before = counters()
        arguments = [source, folder / "output", method, client.scheduler.address]
        driver = subprocess.check_output([sys.executable, "-c", DRIVER, *arguments])
        tasks, moved, scheduling = (b - a for a, b in zip(before, counters(), strict=True))
        seconds, megabytes = json.loads(driver)
        shutil.rmtree(folder / "output")
        return [
            f"`{method}`",
            *(f"{figure:,.0f}" for figure in (splits, tasks, moved)),
            *(f"{seconds:.1f}", f"{megabytes:,.0f}", f"{scheduling:.1f}"),
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.driver", description=__doc__)
    parser.add_argument("splits", nargs="*", type=int, default=[1_000, 10_000, 100_000])
    parser.add_argument("--method", default="mice")
    parser.add_argument("--workers", type=int, default=16)
    options = parser.parse_args()
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    print_table(HEADER, (measure(options.method, n, options.workers) for n in options.splits))
