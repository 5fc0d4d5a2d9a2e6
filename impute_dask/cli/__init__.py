"""The command line. Commands import what they need when they run, so that help is instant."""

import errno
import gc
import io
import sys
from typing import Annotated

import typer

from impute_dask.cli import commands, evaluating, flows, forgetting, inspecting, profiling, startup
from impute_dask.errors import ImputeError
from impute_dask.retry import is_transient
from impute_dask.version import __version__

app = typer.Typer(
    name="impute-dask",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    flows.demo,
    profiling.profile,
    evaluating.evaluate,
    commands.run,
    commands.fit,
    commands.reprocess,
    flows.serve,
    inspecting.history,
    forgetting.forget,
    inspecting.audit,
    inspecting.verify,
    inspecting.restore,
    inspecting.methods,
    inspecting.schema,
):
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
    startup.tune()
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
    """A message and an exit code for what users can mend. Anything else is a bug of ours."""
    if isinstance(error, ImputeError):
        return str(error), error.exit_code
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"The disk is full ({error}). Free some space and run again to resume.", 1
    if isinstance(error, PermissionError) or type(error).__name__.endswith("CredentialsError"):
        return f"Access was refused: {error}. Check the permissions or the credentials.", 2
    if isinstance(error, FileNotFoundError | NotADirectoryError | FileExistsError):
        return f"{error}. Check the path.", 2
    if isinstance(error, OSError) or is_transient(error):
        return f"Storage failed: {error}. Run again to resume once it is mended.", 1
    if isinstance(error, MemoryError):
        return "Out of memory. Run again with fewer --workers to resume.", 1
    return None
