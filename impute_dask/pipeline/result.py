"""The results of `run` and `fit`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from impute_dask.io.location import locate
from impute_dask.io.manifest import REPORT, ColumnEntry, Hold, Manifest, ManifestHeader, RunRecord
from impute_dask.report import page
from impute_dask.report.pictures import main_pictures

_LARGE_KEYS = ("files", "other_files", "source_schemas", "schema", "keys", "effects")


@dataclass(frozen=True)
class Result:
    output: str
    manifest: Manifest = field(repr=False)
    changed: bool
    """False if the output was already up to date."""

    @property
    def data(self) -> str:
        """The folder to point readers at."""
        return f"{self.output}/data"

    @property
    def audit(self) -> str:
        return f"{self.output}/audit"

    @property
    def model(self) -> str:
        return f"{self.output}/model"

    @property
    def report(self) -> str:
        return f"{self.output}/{REPORT}"

    @property
    def this_run(self) -> RunRecord | None:
        """What this run read, filled, held and removed. None if it had nothing to do."""
        return self.manifest["last_run"] if self.changed else None

    @property
    def held(self) -> dict[str, Hold]:
        """The partitions that are held back, by this run or an earlier one."""
        return self.manifest["held"]

    @property
    def counts(self) -> dict[str, int]:
        """Files, rows and cells of the whole output."""
        return self.manifest["counts"]

    @property
    def columns(self) -> dict[str, ColumnEntry]:
        return self.manifest["columns"]

    def document(self) -> dict[str, Any]:
        """The manifest without its lists of files, as `--json` prints it."""
        paths = {"output": self.output, "data": self.data, "audit": self.audit}
        status = {"report": self.report, "changed": self.changed, "this_run": self.this_run}
        return paths | status | _brief(self.manifest)

    def pictures(self) -> list[tuple[str, str]]:
        """The report's main pictures: a title and a standalone SVG document for each."""
        return list(main_pictures(self.manifest))

    def _repr_html_(self) -> str:
        return self._page().cell()

    def _page(self) -> page.Report:
        return page.Report(self.manifest, locate(self.output), self.changed)


@dataclass(frozen=True)
class Imputations(Sequence[Result]):
    """The result of each imputation."""

    output: str
    results: list[Result]

    def __len__(self) -> int:
        return len(self.results)

    def __getitem__(self, index: Any) -> Any:
        return self.results[index]

    def document(self) -> dict[str, Any]:
        return {"output": self.output, "imputations": [result.document() for result in self]}

    def _repr_html_(self) -> str:
        return page.cell_of_imputations([result._page() for result in self])


@dataclass(frozen=True)
class FitResult:
    model: str
    """The folder to pass as `model`."""
    manifest: ManifestHeader = field(repr=False)

    def __fspath__(self) -> str:
        return self.model

    def document(self) -> dict[str, Any]:
        return {"folder": self.model} | _brief(self.manifest)


def _brief(manifest: ManifestHeader) -> dict[str, Any]:
    return {k: v for k, v in manifest.items() if k not in _LARGE_KEYS}
