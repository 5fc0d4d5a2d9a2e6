"""Runs the command line, and strikes at a chosen moment:

python -m tests.saboteur MODULE:ATTRIBUTE CALL ACTION COMMAND...

Just before that call of the function, ACTION `kill` sends SIGKILL, and `wait:FILE` creates FILE and
then waits for it to be deleted.
"""

import itertools
import os
import pkgutil
import signal
import sys
import time
from pathlib import Path


def arm(where, call, action):
    module, _, attribute = where.partition(":")
    holder, _, name = attribute.rpartition(".")
    owner = pkgutil.resolve_name(f"impute_dask.{module}:{holder}")
    original, calls = getattr(owner, name), itertools.count(1)

    def struck(*arguments, **options):
        if next(calls) == int(call):
            if action == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            (flag := Path(action.removeprefix("wait:"))).touch()
            while flag.exists():
                time.sleep(0.02)
        return original(*arguments, **options)

    setattr(owner, name, struck)


def dask_setup(worker):
    """As a Dask preload, strikes in a worker."""
    arm(*os.environ["SABOTAGE"].split())


if __name__ == "__main__":
    from impute_dask.cli import main
    from impute_dask.io import dataset

    dataset.TASK_FILES = 1
    arm(*sys.argv[1:4])
    sys.argv[1:] = sys.argv[4:]
    main()
