"""Lays out the report of a run, as a file and as a notebook cell."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from markupsafe import Markup

from impute_dask.drawing import page
from impute_dask.drawing.page import folded, gallery, join, section, table, tag
from impute_dask.drawing.text import counted, minute, percent
from impute_dask.errors import quoted_list
from impute_dask.incremental import history
from impute_dask.incremental.remedies import Remedy, Wording
from impute_dask.io.location import Location
from impute_dask.io.manifest import REPORT, Manifest, RunRecord
from impute_dask.report import pictures, summary
from impute_dask.report import pictures as trend
from impute_dask.report.advice import concerns, findings_without_hold

_TITLE = "What filling did to the data"
_MAX_NAMED = 12
_MAX_HOLDS = 10
_MAX_REASONS = 5


def report(manifest: Manifest, output: Location) -> str:
    """The file that is committed with the manifest."""
    return page.document(_TITLE, Report(manifest, output).body())


def cell_of_imputations(reports: Sequence["Report"]) -> str:
    rows = [[i, r.manifest["counts"]["filled"], r.place] for i, r in enumerate(reports, 1)]
    listed = section(
        counted(len(rows), "imputation"),
        "The first is shown above. Analyse each by itself, and combine the results with `pool`.",
        table(["Imputation", "Fills", "Report"], rows),
    )
    return str(page.fragment(reports[0].overview(), listed))


@dataclass(frozen=True)
class Report:
    manifest: Manifest
    output: Location
    changed: bool = True
    """False if the run committed nothing, so that the manifest is an earlier run's."""
    wording: Wording = field(default_factory=Wording)

    @property
    def place(self) -> str:
        return str(self.output / REPORT)

    @property
    def record(self) -> RunRecord | None:
        return self.manifest["last_run"] if self.changed else None

    def body(self) -> Markup:
        return join(self.overview(), _details(self.manifest, self.wording))

    def cell(self) -> str:
        rest = folded("The rest of the report", _details(self.manifest, self.wording))
        return str(page.fragment(self.overview(), rest, page.remark(f"Saved as {self.place}")))

    def overview(self) -> Markup:
        """This run first, and then the output that it belongs to."""
        manifest, record = self.manifest, self.record
        own = whole = Markup()
        if record and not summary.is_whole(manifest, record):
            lead = "The gaps in the rows that this run wrote."
            own = section("This run by column", lead, table(*summary.columns(manifest, record)))
        if not summary.is_whole(manifest, record):
            lead = "With what earlier runs wrote."
            whole = section("The whole output", lead, page.tiles(_facts(manifest)))
        return join(
            self.top(),
            own,
            self.trend,
            whole,
            section(
                "Fills by column",
                "The columns with most gaps, and what became of these.",
                gallery(pictures.by_column(manifest)),
                _columns(manifest),
            ),
        )

    def top(self) -> Markup:
        """The run's figures, its partitions, the open holds and the warnings."""
        manifest, record = self.manifest, self.record
        methods = ", ".join(dict.fromkeys(step["method"] for step in manifest["steps"]))
        subject = f"{manifest['input'].rstrip('/').rpartition('/')[2]} · {methods}"
        if record is None:
            return join(
                page.heading(_TITLE, subject, {}),
                tag("p", summary.IDLE, class_="verdict"),
                *self._holds(),
                section("Earlier warnings", summary.last_change(manifest), *self._warnings()),
            )
        subject += f" · {minute(manifest['finished'])} UTC"
        facts = _facts(manifest) if summary.is_whole(manifest, record) else _own_facts(record)
        if record["rows_removed"]:
            facts["earlier rows removed or replaced"] = f"{record['rows_removed']:,}"
        is_calm = not manifest["held"] and all(c.level == "note" for c in concerns(manifest))
        return join(
            page.heading(_TITLE, subject, facts),
            *(tag("p", said) for said in summary.partitions(record, _MAX_NAMED)),
            page.notice("good", "No check failed, and there is no warning.") if is_calm else "",
            *self._holds(),
            *self._warnings(),
        )

    @cached_property
    def trend(self) -> Markup:
        records = history.records(self.output, self.manifest, trend.TREND_RUNS)
        found = trend.trends(records)
        return section(
            "Missing share over the runs",
            f"In the rows that each of the last {len(trend.nights(records))} runs wrote. The "
            "columns that the latest moved furthest from their median come first.",
            gallery(trend.trend_picture(records, found)),
            folded(f"Figures for {counted(len(found), 'column')}", table(*trend.trend_grid(found))),
        )

    def _holds(self) -> Iterator[Markup]:
        holds = summary.holds(self.manifest, self.record, self.output.url)
        for hold in holds[:_MAX_HOLDS]:
            reasons = map(self.wording.text, hold.reasons[:_MAX_REASONS])
            items = [*reasons, *map(self._remedy, hold.remedies)]
            yield page.notice("failed", hold.title, items=items)
        if others := [hold.partition for hold in holds[_MAX_HOLDS:]]:
            yield page.notice("failed", f"Also holding back {summary.named(others, _MAX_NAMED)}")

    def _remedy(self, remedy: Remedy) -> Markup:
        code = tag("code", self.wording.command(remedy.command)) if remedy.command else ""
        return join(remedy.said, " ", code)

    def _warnings(self) -> Iterator[Markup]:
        word = self.wording.text
        for level, said, advice, code in concerns(self.manifest):
            yield page.notice(level, word(said), word(advice), word(code))


def _own_facts(record: RunRecord) -> dict[str, str]:
    return {
        f"rows in this run, in {counted(record['files'], 'file')}": f"{record['rows']:,}",
        "missing cells": f"{record['missing']:,}",
        "filled": f"{record['filled']:,}",
    }


def _facts(manifest: Manifest) -> dict[str, str]:
    counts = manifest["counts"]
    share = percent(counts["missing"] / (counts["rows_in"] * len(manifest["columns"]) or 1))
    facts = {
        f"rows in {counted(counts['files'], 'file')}": counts["rows_in"],
        f"missing cells ({share})": counts["missing"],
        "filled": counts["filled"],
        "left missing": counts["unfilled"],
    } | {f"rows {verb}": n for verb in ("dropped", "added") if (n := counts[f"{verb}_rows"])}
    return {label: f"{n:,}" for label, n in facts.items()}


def _details(manifest: Manifest, wording: Wording) -> Markup:
    counts, sampled = manifest["counts"], manifest["effects"]["rows"]
    basis = "all rows" if sampled == counts["rows_in"] else f"a sample of {counted(sampled, 'row')}"
    if counts["files_written"] < counts["files"]:
        basis += f" from the {counted(counts['files_written'], 'file')} that this run wrote"
    return join(
        section(
            "Fills by partition",
            "The share of each partition's rows in which a column was filled. A cell darker than "
            "its row points to a source that failed there.",
            gallery(pictures.by_partition(manifest)),
        ),
        section(
            "Observed and filled values",
            "Best guesses are narrower than real values. Fills that lie elsewhere are right if the "
            f"rows with gaps differ from the rest, and suspect if not. Measured on {basis}.",
            gallery(pictures.distributions(manifest)),
        ),
        section(
            "Variance and correlation",
            f"Observed cells before, against all cells after. Measured on {basis}.",
            gallery(pictures.spread(manifest), captions=True),
        ),
        section(
            "Held-out error",
            "Observed cells were hidden and guessed. 1 is the error of the mean or mode, and 0 is "
            "perfect. Real gaps can be harder than hidden ones. Draws add noise on purpose, and "
            "score higher than best guesses.",
            gallery(pictures.held_out(manifest), captions=True),
            _scores(manifest),
        ),
        section(
            "Convergence",
            "In standard deviations. The change that a sweep makes to a column should come down, "
            "and the mean of a chain's fills should show no trend. If not, raise `sweeps`.",
            gallery(pictures.convergence(manifest), captions=True),
            _sweeps(manifest),
        ),
        section(
            "Dropped rows",
            "How the rows that stay differ from all rows.",
            table(*summary.shifts(manifest, 12)),
        ),
        section("Classes", "Rows before and after rebalancing.", _classes(manifest)),
        section("Checks", "", _checks(manifest, wording)),
        section(
            "About this run",
            "The figures on this page are in manifest.json and runs/.",
            _about(manifest),
        ),
    )


def _columns(manifest: Manifest) -> Markup:
    grid = summary.fills(pictures.holed(manifest))
    return folded(f"Methods and reasons for {counted(len(grid.rows), 'column')}", table(*grid))


def _scores(manifest: Manifest) -> Markup:
    grid = summary.held_out(manifest)
    return folded("Models, and errors in each column's units", table(*grid))


def _sweeps(manifest: Manifest) -> Markup:
    """For methods that converge as a whole."""
    rows = [
        [pictures.step_title(step), step.get("sweeps"), "yes" if step["converged"] else "no"]
        for step in manifest["steps"]
        if "converged" in step
    ]
    return table(["Step", "Sweeps", "Converged"], rows)


def _classes(manifest: Manifest) -> Markup:
    classes = (pair for step in manifest["steps"] for pair in step.get("classes", {}).items())
    rows = [[name, sizes["before"], sizes["after"]] for name, sizes in classes]
    return table(["Class", "Before", "After"], rows, ["Before", "After"])


def _checks(manifest: Manifest, wording: Wording) -> Markup:
    found = [f for hold in manifest["held"].values() for f in hold["checks"]]
    found += sorted(findings_without_hold(manifest), key=lambda f: f["status"] != "failed")
    rows = [
        [f["partition"] or "all", f["check"], f["status"], wording.text(f["message"])]
        for f in found
    ]
    if rows:
        return table(["Partition", "Check", "Status", "Finding"], rows)
    if manifest["recipe"].get("checks") or not manifest["refitted"]:
        return page.remark("All checks passed.")
    return page.remark(page.prose("The recipe sets none. `checks: {max_filled: 0.3}` is one."))


def _about(manifest: Manifest) -> Markup:
    rows = [[pictures.step_title(s), quoted_list(s["columns"], 12)] for s in manifest["steps"]]
    rows += [
        [title, quoted_list(names, 12)]
        for title, names in summary.changed_columns(manifest).items()
    ]
    fitted = "fitted on these files" if manifest["refitted"] else "fitted earlier"
    rows += [
        ["Run", f"{manifest['run']}, seed {manifest['seed']}"],
        ["Model", f"{manifest['model']}, {fitted}"],
        ["Versions", ", ".join(map(" ".join, manifest["versions"].items()))],
    ]
    return table(["", ""], rows)
