"""The command line. Commands import what they need when they run, so that help is instant."""

import ctypes
import errno
import gc
import io
import os
import sys
from typing import Annotated

import typer

from impute_dask.cli import commands
from impute_dask.errors import ImputeError
from impute_dask.retry import is_transient
from impute_dask.version import __version__

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h

app = typer.Typer(
    name="impute-dask",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in commands.COMMANDS:
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"impute-dask {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Fill missing values in Parquet datasets of any size, and record every fill."""


def main() -> None:
    _tune_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except Exception as error:
        if (explained := _explain(error)) is None:
            raise
        from impute_dask.cli.terminal import say_error

        say_error(explained[0])
        sys.exit(explained[1])
    finally:
        gc.freeze()  # collecting Numba's objects on the way out takes a quarter of a second


def _explain(error: Exception) -> tuple[str, int] | None:
    """A message and an exit code for an error that users can fix. Anything else is a bug."""
    if isinstance(error, ImputeError):
        return str(error), error.exit_code
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"The disk is full ({error}). Free some space and run again to resume.", 1
    if isinstance(error, PermissionError) or type(error).__name__.endswith("CredentialsError"):
        return f"Access was refused: {error}. Check the permissions or the credentials.", 2
    if isinstance(error, FileNotFoundError | NotADirectoryError | FileExistsError):
        return f"{error}. Check the path.", 2
    if isinstance(error, OSError) or is_transient(error):
        return f"Storage failed: {error}. Run again to resume once it is fixed.", 1
    if isinstance(error, MemoryError):
        return "Out of memory. Run again with fewer --workers to resume.", 1
    return None


def _tune_process() -> None:
    """Call before any heavy library is imported. Only a command may: it owns its process."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # tasks are the parallelism
    gc.set_threshold(100_000, 20, 20)  # footers are many small objects that hold no cycles
    # Each batch needs the memory that the last one freed, and fresh pages cost a fault each.
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "5000")  # Arrow's allocator, in milliseconds
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)
