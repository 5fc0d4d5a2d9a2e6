"""Lays out the report of a run, as a file and as a notebook cell."""

from collections.abc import Mapping

from markupsafe import Markup

from impute_dask.drawing import page
from impute_dask.drawing.figures import counted, percent
from impute_dask.drawing.markup import join
from impute_dask.drawing.page import folded, gallery, section, table
from impute_dask.errors import listing
from impute_dask.pipeline.publishing.report import grids, pictures
from impute_dask.pipeline.publishing.report.advice import concerns
from impute_dask.storage.output.manifest import Manifest

_TITLE = "What filling did to the data"


def report(manifest: Manifest) -> str:
    return page.document(_TITLE, _overview(manifest), _details(manifest))


def cell(manifest: Manifest, place: str) -> str:
    rest = folded("The rest of the report", _details(manifest))
    return str(page.fragment(_overview(manifest), rest, page.remark(f"Saved as {place}")))


def cell_of_imputations(manifests: Mapping[str, Manifest]) -> str:
    """`manifests` is keyed by the place of each imputation's report."""
    rows = [[i, m["counts"]["filled"], at] for i, (at, m) in enumerate(manifests.items(), 1)]
    listed = section(
        counted(len(rows), "imputation"),
        "The first is shown above. Analyse each by itself, and combine the results with `pool`.",
        table(["Imputation", "Fills", "Report"], rows),
    )
    return str(page.fragment(_overview(next(iter(manifests.values()))), listed))


def _overview(manifest: Manifest) -> Markup:
    counts = manifest["counts"]
    share = percent(counts["missing"] / (counts["rows_in"] * len(manifest["columns"]) or 1))
    facts = {
        f"rows in {counted(counts['files'], 'file')}": counts["rows_in"],
        f"missing cells ({share})": counts["missing"],
        "filled": counts["filled"],
        "left missing": counts["unfilled"],
    } | {f"rows {verb}": n for verb in ("dropped", "added") if (n := counts[f"{verb}_rows"])}
    methods = ", ".join(dict.fromkeys(step["method"] for step in manifest["steps"]))
    name = manifest["input"].rstrip("/").rpartition("/")[2]
    subject = f"{name} · {methods} · {manifest['finished'][:16].replace('T', ' ')} UTC"
    found = concerns(manifest)
    is_calm = all(concern.level == "note" for concern in found)
    return join(
        page.heading(_TITLE, subject, {label: f"{n:,}" for label, n in facts.items()}),
        page.notice("good", "No check failed, and there is no warning.") if is_calm else "",
        *(page.notice(*concern) for concern in found),
        section(
            "Fills by column",
            "The columns with most gaps, and what became of these.",
            gallery(pictures.by_column(manifest)),
            _columns(manifest),
        ),
    )


def _details(manifest: Manifest) -> Markup:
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
            table(*grids.shifts(manifest, 12)),
        ),
        section("Classes", "Rows before and after rebalancing.", _classes(manifest)),
        section("Checks", "", _checks(manifest)),
        section("This run", "manifest.json has every figure on this page.", _about(manifest)),
    )


def _columns(manifest: Manifest) -> Markup:
    grid = grids.fills(pictures.holed(manifest))
    return folded(f"Methods and reasons for {counted(len(grid.rows), 'column')}", table(*grid))


def _scores(manifest: Manifest) -> Markup:
    grid = grids.held_out(manifest)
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


def _checks(manifest: Manifest) -> Markup:
    earlier = [
        f for h in manifest["held"].values() if h["run"] != manifest["run"] for f in h["checks"]
    ]
    found = sorted([*manifest["checks"], *earlier], key=lambda f: f["status"] != "failed")
    rows = [[f["partition"] or "all", f["check"], f["status"], f["message"]] for f in found]
    if rows:
        return table(["Partition", "Check", "Status", "Finding"], rows)
    if manifest["recipe"].get("checks") or not manifest["refitted"]:
        return page.remark("All checks passed.")
    return page.remark(page.prose("The recipe sets none. `checks: {max_filled: 0.3}` is one."))


def _about(manifest: Manifest) -> Markup:
    rows = [[pictures.step_title(s), listing(s["columns"], 12)] for s in manifest["steps"]]
    rows += [
        [title, listing(names, 12)] for title, names in grids.changed_columns(manifest).items()
    ]
    fitted = "fitted on these files" if manifest["refitted"] else "fitted earlier"
    rows += [
        ["Run", f"{manifest['run']}, seed {manifest['seed']}"],
        ["Model", f"{manifest['model']}, {fitted}"],
        ["Versions", ", ".join(map(" ".join, manifest["versions"].items()))],
    ]
    return table(["", ""], rows)
