"""The commands that start Prefect themselves."""

from typing import TYPE_CHECKING, Annotated, cast

from typer import Argument, Option

if TYPE_CHECKING:
    from impute_dask.pipeline.result import Result


def demo(
    output: Annotated[str, Argument(metavar="[OUTPUT]", help="Where to write.")] = "demo-output",
) -> None:
    """Run the Prefect flow on a bundled table of weather readings. Nothing to set up."""
    from impute_dask import demo as bundled
    from impute_dask.cli import answers, summary, terminal
    from impute_dask.orchestration import launch

    terminal.say(f"Filling {bundled.CREDIT}\nStarting Prefect, which takes a few seconds...")
    result = cast("Result", launch.run(bundled.job(output)))
    terminal.out.print(answers.before_and_after(*bundled.examples(result)), summary.of_run(result))


def serve(
    jobs: Annotated[
        list[str], Argument(metavar="JOB.yaml...", help="What to run, when and where.")
    ],
    port: Annotated[
        int | None,
        Option(min=0, max=65535, help="For a server that it starts. Default: 4200 if it is free."),
    ] = None,
) -> None:
    """Schedule jobs and watch them in the Prefect UI. Starts a server, unless one is configured."""
    from impute_dask.cli import terminal
    from impute_dask.orchestration import serving

    serving.serve(jobs, port, lambda said: terminal.out.print(terminal.text(said), soft_wrap=True))
