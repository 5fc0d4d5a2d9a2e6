"""Lays out the report of a run, as a file and as a notebook cell."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from markupsafe import Markup

from impute_dask.drawing import page
from impute_dask.drawing.page import collapsible, gallery, join, section, table, tag
from impute_dask.drawing.text import counted, minute, percent
from impute_dask.errors import quoted_list
from impute_dask.incremental import history
from impute_dask.incremental.remedies import AdviceFormatter, Remedy
from impute_dask.io.location import Location
from impute_dask.io.manifest import REPORT, Manifest, RunRecord
from impute_dask.report import pictures, summary
from impute_dask.report.advice import concerns, findings_without_hold

_TITLE = "What filling did to the data"
_MAX_NAMED, _MAX_HOLDS, _MAX_REASONS = 12, 10, 5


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
    wording: AdviceFormatter = field(default_factory=AdviceFormatter)

    @property
    def place(self) -> str:
        return str(self.output / REPORT)

    @property
    def record(self) -> RunRecord | None:
        return self.manifest["last_run"] if self.changed else None

    def body(self) -> Markup:
        return join(self.overview(), _details(self.manifest, self.wording))

    def cell(self) -> str:
        rest = collapsible("The rest of the report", _details(self.manifest, self.wording))
        return str(page.fragment(self.overview(), rest, page.caption(f"Saved as {self.place}")))

    def overview(self) -> Markup:
        """This run first, and then the output that it belongs to."""
        manifest, record = self.manifest, self.record
        this_run = whole = Markup()
        if not summary.wrote_all_files(manifest, record):
            lead = "Including what earlier runs wrote."
            whole = section("The whole output", lead, page.tiles(_output_figures(manifest)))
            if record:
                lead = "The gaps in the rows that this run wrote."
                grid = summary.columns(manifest, record)
                this_run = section("This run by column", lead, table(*grid))
        grid = summary.fills(pictures.incomplete_columns(manifest))
        fills = section(
            "Fills by column",
            "The columns with most gaps, and what happened to those gaps.",
            gallery(pictures.by_column(manifest)),
            collapsible(
                f"Methods and reasons for {counted(len(grid.rows), 'column')}", table(*grid)
            ),
        )
        return join(self.top(), this_run, self.trend, whole, fills)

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
        is_whole = summary.wrote_all_files(manifest, record)
        figures = _output_figures(manifest) if is_whole else _run_figures(record)
        if record["rows_removed"]:
            figures["earlier rows removed or replaced"] = f"{record['rows_removed']:,}"
        is_clean = not manifest["held"] and all(c.level == "note" for c in concerns(manifest))
        return join(
            page.heading(_TITLE, subject, figures),
            *(tag("p", line) for line in summary.partitions(record, _MAX_NAMED)),
            page.notice("good", "No check failed, and there is no warning.") if is_clean else "",
            *self._holds(),
            *self._warnings(),
        )

    @cached_property
    def trend(self) -> Markup:
        records = history.records(self.output, self.manifest, pictures.TREND_RUNS)
        trends = pictures.trends(records)
        grid = pictures.trend_grid(trends)
        return section(
            "Missing share over the runs",
            f"In the rows that each of the last {len(pictures.ingesting_runs(records))} runs "
            "wrote. Columns whose latest share is furthest from their median come first.",
            gallery(pictures.trend_picture(records, trends)),
            collapsible(f"Figures for {counted(len(trends), 'column')}", table(*grid)),
        )

    def _holds(self) -> Iterator[Markup]:
        holds = summary.holds(self.manifest, self.record, self.output.url)
        for hold in holds[:_MAX_HOLDS]:
            reasons = map(self.wording.text, hold.reasons[:_MAX_REASONS])
            items = [*reasons, *map(self._remedy, hold.remedies)]
            yield page.notice("failed", hold.title, items=items)
        if others := [hold.partition for hold in holds[_MAX_HOLDS:]]:
            yield page.notice(
                "failed", f"Also holding back {summary.format_partitions(others, _MAX_NAMED)}"
            )

    def _remedy(self, remedy: Remedy) -> Markup:
        code = tag("code", self.wording.command(remedy.command)) if remedy.command else ""
        return join(remedy.message, " ", code)

    def _warnings(self) -> Iterator[Markup]:
        for level, *texts in concerns(self.manifest):
            message, advice, code = map(self.wording.text, texts)
            yield page.notice(level, message, advice, code)


def _run_figures(record: RunRecord) -> dict[str, str]:
    return {
        f"rows in this run, in {counted(record['files'], 'file')}": f"{record['rows']:,}",
        "missing cells": f"{record['missing']:,}",
        "filled": f"{record['filled']:,}",
    }


def _output_figures(manifest: Manifest) -> dict[str, str]:
    counts = manifest["counts"]
    share = percent(counts["missing"] / (counts["rows_in"] * len(manifest["columns"]) or 1))
    figures = {
        f"rows in {counted(counts['files'], 'file')}": counts["rows_in"],
        f"missing cells ({share})": counts["missing"],
        "filled": counts["filled"],
        "left missing": counts["unfilled"],
    } | {f"rows {verb}": n for verb in ("dropped", "added") if (n := counts[f"{verb}_rows"])}
    return {label: f"{n:,}" for label, n in figures.items()}


def _details(manifest: Manifest, wording: AdviceFormatter) -> Markup:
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
            "Observed cells were hidden and predicted. 1 is the error of the mean or mode, and 0 "
            "is perfect. Real gaps can be harder than hidden ones. Draws add noise on purpose, and "
            "score higher than best guesses.",
            gallery(pictures.held_out(manifest), captions=True),
            collapsible(
                "Models, and errors in each column's units", table(*summary.held_out(manifest))
            ),
        ),
        section(
            "Convergence",
            "In standard deviations. The change that a sweep makes to a column should decrease, "
            "and the mean of a chain's fills should show no trend. If not, raise `sweeps`.",
            gallery(pictures.convergence(manifest), captions=True),
            _sweeps(manifest),
        ),
        section(
            "Dropped rows",
            "How the remaining rows differ from all rows.",
            table(*summary.shifts(manifest, 12)),
        ),
        section(
            "Relations",
            summary.RELATIONS,
            table(["Relation"], [[text] for text in manifest.get("relations", [])]),
        ),
        section("Classes", "Rows before and after rebalancing.", _classes(manifest)),
        section("Checks", "", _checks(manifest, wording)),
        section(
            "About this run",
            "The figures on this page are in manifest.json and runs/.",
            _about(manifest),
        ),
    )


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


def _checks(manifest: Manifest, wording: AdviceFormatter) -> Markup:
    findings = [f for hold in manifest["held"].values() for f in hold["checks"]]
    findings += sorted(findings_without_hold(manifest), key=lambda f: f["status"] != "failed")
    rows = [
        [f["partition"] or "all", f["check"], f["status"], wording.text(f["message"])]
        for f in findings
    ]
    if rows:
        return table(["Partition", "Check", "Status", "Finding"], rows)
    if manifest["recipe"].get("checks") or not manifest["refitted"]:
        return page.caption("All checks passed.")
    return page.caption(page.prose("The recipe has none, such as `checks: {max_filled: 0.3}`."))


def _about(manifest: Manifest) -> Markup:
    rows = [[pictures.step_title(s), quoted_list(s["columns"], 12)] for s in manifest["steps"]]
    for title, names in summary.changed_columns(manifest).items():
        rows.append([title, quoted_list(names, 12)])
    fitted = "fitted on these files" if manifest["refitted"] else "fitted earlier"
    rows += [
        ["Run", f"{manifest['run']}, seed {manifest['seed']}"],
        ["Model", f"{manifest['model']}, {fitted}"],
        ["Versions", ", ".join(map(" ".join, manifest["versions"].items()))],
    ]
    return table(["", ""], rows)
