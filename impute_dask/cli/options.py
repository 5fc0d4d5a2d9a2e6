"""The options that several commands share."""

from typing import Annotated

from typer import Argument, Option

_HOW, _WHERE = "How to fill", "Where to run"

Input = Annotated[
    str, Argument(metavar="INPUT", help="A Parquet file, folder, glob or URL, or a Delta table.")
]
Output = Annotated[str, Argument(metavar="OUTPUT", help="The output folder of a run.")]
Method = Annotated[
    str | None,
    Option(metavar="NAME", help="See `impute-dask methods`. Default: auto.", rich_help_panel=_HOW),
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="OPTION=VALUE", help="An option of the method.", rich_help_panel=_HOW),
]
Recipe = Annotated[
    str | None, Option(metavar="FILE", help="A YAML recipe of steps.", rich_help_panel=_HOW)
]
Model = Annotated[
    str | None,
    Option(
        metavar="FOLDER",
        help="Apply a saved model, or one that OUTPUT keeps, by its id.",
        rich_help_panel=_HOW,
    ),
]
Target = Annotated[
    str | None,
    Option(
        metavar="COLUMN", help="The label: never filled, and no predictor.", rich_help_panel=_HOW
    ),
]
Seed = Annotated[
    int | None, Option(metavar="N", help="Decides every sample. Default: 0.", rich_help_panel=_HOW)
]
Workers = Annotated[
    int | None,
    Option(metavar="N", help="Local workers. Default: one for each core.", rich_help_panel=_WHERE),
]
MemoryLimit = Annotated[
    str | None, Option(metavar="SIZE", help="For each worker, such as 2GB.", rich_help_panel=_WHERE)
]
Scheduler = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Use an existing Dask cluster.", rich_help_panel=_WHERE),
]
StallTimeout = Annotated[
    float,
    Option(
        metavar="SECONDS",
        min=1,
        help="Give up on a cluster that does no work for so long.",
        rich_help_panel=_WHERE,
    ),
]
Prefect = Annotated[
    bool, Option("--prefect", help="Run as a Prefect flow.", rich_help_panel=_WHERE)
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the result of another recipe.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document, and nothing else.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show the plan, and write nothing.")]
Accept = Annotated[
    list[str] | None,
    Option(metavar="PARTITION", help="Publish it although it fails a check, on the record."),
]
