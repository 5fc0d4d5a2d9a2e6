"""The warnings and notes about a run, each with advice on what to do."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from impute_dask.drawing.text import counted, percent
from impute_dask.errors import quoted_list
from impute_dask.io.manifest import CheckResult, Finding, Manifest
from impute_dask.recipe import Recipe
from impute_dask.report import pictures
from impute_dask.table.edits import ReasonPrefix

# The thresholds of the warnings are rules of thumb.
_MUCH_FILLED, _LITTLE_VARIANCE = 0.3, 0.85
_MOVED_CORRELATION, _MOVED_SHARE, _MOVED_MEAN = 0.1, 0.05, 0.1
_MAX_REASONS = 6

_REMEDIES = {
    "max_filled": "Fix the source, or raise `max_filled` in the recipe's checks.",
    "max_unfilled": "Name the column in a step, or raise `max_unfilled` in the recipe's checks.",
    "outage": "Find out why the column is empty at the source.",
    "missing_rate": "Find out what changed at the source: the new gaps may have another cause.",
    "new_categories": "They are kept, but predict nothing. `reprocess --refit` learns them.",
    "distribution": "If the change is real, refit with `reprocess --refit`.",
}
_BY_REASON = {
    ReasonPrefix.EXTRAPOLATED: (
        "warning",
        "extrapolated into groups that never observe the column",
        "Nothing in the data can confirm them. Collect some values in those groups, or stop "
        "naming the column in the step, which leaves these cells missing.",
    ),
    ReasonPrefix.FALLBACK: (
        "warning",
        "made by a fallback, not by the method asked for",
        "Their rows or groups had nothing to learn from. Add predictors, use coarser `by` groups, "
        "or add a later step that suits them.",
    ),
    ReasonPrefix.CLIPPED: (
        "note",
        "clipped to the bounds or the observed range",
        "A few are normal. Many mean that the model suits the column badly: compare others with "
        "`impute-dask evaluate`.",
    ),
}


class Concern(NamedTuple):
    level: str
    message: str
    advice: str = ""
    code: str = ""


def concerns(manifest: Manifest) -> list[Concern]:
    """The most severe first. Columns with the same problem share one entry."""
    entries = [c for rule in (_checks, _fills, _effects, _steps, _unfilled) for c in rule(manifest)]
    # The manifest's notes repeat these, for the terminal.
    unconverged = list(filter(None, map(convergence_note, manifest["steps"])))
    entries += [Concern("warning", note) for note in unconverged]
    entries += [Concern("note", note) for note in manifest["notes"] if note not in unconverged]
    return sorted(entries, key=lambda concern: ("failed", "warning", "note").index(concern.level))


def convergence_note(step: dict[str, Any]) -> str | None:
    """The manifest's note on a step in which some columns did not converge."""
    if names := [name for name, c in step.get("convergence", {}).items() if not c["converged"]]:
        title = pictures.step_title(step)
        return f"{title} did not converge for {quoted_list(names)}. Raise `sweeps`."
    return None


def findings_without_hold(manifest: Manifest) -> list[CheckResult]:
    held = manifest["held"]
    return [
        finding
        for finding in manifest["checks"]
        if finding["partition"] not in held or finding not in held[finding["partition"]]["checks"]
    ]


def mostly_absent(manifest: Manifest) -> list[Finding]:
    """The findings on columns that are mostly fills. Others show as doubts or as gaps left."""
    found = (f for f in manifest.get("findings", []) if f["kind"] == "mostly_absent")
    return [finding for finding in found if manifest["columns"][finding["columns"][0]]["filled"]]


def _checks(manifest: Manifest) -> Iterator[Concern]:
    """Findings that hold a partition back are left out, since they are shown with their hold."""
    similar: dict[tuple[str, str, str], list[CheckResult]] = {}
    for finding in findings_without_hold(manifest):
        message = finding["message"] if finding["check"] == "doubts" else ""  # never merged
        similar.setdefault((finding["check"], finding["status"], message), []).append(finding)
    for (check, status, _), (first, *others) in similar.items():
        where = f" in {first['partition']}" if first["partition"] else ""
        more = f" And {len(others):,} more like it." if others else ""
        yield Concern(
            "note" if status == "accepted" else status,
            f"{status.capitalize()}{where}: {first['message']}{more}",
            _REMEDIES.get(check, ""),
        )


def _fills(manifest: Manifest) -> Iterator[Concern]:
    columns, rows = pictures.incomplete_columns(manifest), manifest["counts"]["rows_in"]
    for prefix, (level, how, advice) in _BY_REASON.items():
        cells = {n: count for n, c in columns.items() if (count := pictures.count_fills(c, prefix))}
        if total := sum(cells.values()):
            were = f"{counted(total, 'fill')} {'was' if total == 1 else 'were'}"
            yield Concern(level, f"{were} {how}: {quoted_list(cells)}.", advice)
    much = [name for name, column in columns.items() if column["filled"] > _MUCH_FILLED * rows]
    for finding in mostly_absent(manifest)[:_MAX_REASONS]:
        yield Concern("warning", finding["message"], finding["advice"])
    if much:
        yield Concern(
            "warning",
            f"Over {_MUCH_FILLED:.0%} of the values are fills in {quoted_list(much)}.",
            "Results on these columns rest on the model.",
        )


def _effects(manifest: Manifest) -> Iterator[Concern]:
    # Draws rightly change a distribution, where the gaps lie in other rows than the values.
    steps = Recipe.model_validate(manifest["recipe"]).steps
    guesses = any(step.fills and not step.is_random() for step in steps)
    kept = pictures.variances(manifest)
    if narrow := [name for name, share in kept.items() if guesses and share < _LITTLE_VARIANCE]:
        yield Concern(
            "warning",
            f"Filling narrowed {quoted_list(narrow)}, to {kept[narrow[0]]:.0%} of the variance.",
            "That is harmless for prediction, but makes intervals too narrow. For inference, draw "
            "several imputations and pool the results:",
            "impute-dask run INPUT NEW_OUTPUT --method mice --imputations 20",
        )
    grown = [n for n in manifest["effects"]["columns"] if _gain(manifest, n) > _MOVED_SHARE]
    if grown and guesses:
        yield Concern(
            "warning",
            f"A category grew by over {100 * _MOVED_SHARE:.0f} points in {quoted_list(grown)}.",
            "Best guesses favour the most frequent category. If you will count by these columns, "
            "draw the fills instead, with `random`, `hot_deck` or `draw: true`.",
        )
    for a, b, before, after in manifest["effects"]["correlations"][:1]:
        if abs(after - before) > _MOVED_CORRELATION:
            yield Concern(
                "warning",
                f"The correlation of {a!r} and {b!r} went from {before:.2f} to {after:.2f}.",
                "Single values such as a mean weaken correlations, and best guesses inflate them; "
                "draws do neither. It may also be real, if the rows with gaps are unusual.",
            )


def _steps(manifest: Manifest) -> Iterator[Concern]:
    for step in manifest["steps"]:
        title, scores = pictures.step_title(step), pictures.scores(manifest, step)
        if step.get("converged") is False:
            yield Concern("warning", f"{title} did not converge.", "Raise `sweeps`.")
        weak = [name for name, score in scores.items() if score["relative"] >= pictures.NO_GAIN]
        if weak and not manifest["recipe"]["steps"][step["step"] - 1].get("draw"):
            yield Concern(
                "note",
                f"{title} predicts no better than the mean or mode for {quoted_list(weak)}.",
                "The other columns say little about these. Do not rely on single fills, and "
                "consider `indicator: true` so that later models can tell them apart.",
            )
        if moved := [n for n, s in step.get("shifts", {}).items() if abs(s["shift"]) > _MOVED_MEAN]:
            yield Concern(
                "warning",
                f"{title} dropped rows that differ from the rest in {quoted_list(moved)}.",
                "The remaining rows are a biased sample. Fill the gaps instead.",
            )


def _gain(manifest: Manifest, name: str) -> float:
    """The most that the fills added to the share of any of a column's categories."""
    comparison, column = manifest["effects"]["columns"][name], manifest["columns"][name]
    if "levels" not in comparison:
        return 0
    cells = manifest["counts"]["rows_in"] - column["missing"] + column["filled"]
    most = max(
        new - old for old, new in zip(comparison["observed"], comparison["filled"], strict=True)
    )
    return most * column["filled"] / cells


def _unfilled(manifest: Manifest) -> Iterator[Concern]:
    columns, by_reason = pictures.incomplete_columns(manifest), dict[str, dict[str, int]]()
    for name, column in columns.items():
        for part in column["left"]:
            by_reason.setdefault(str(part["reason"]), {})[name] = part["cells"]
    ranked = sorted(by_reason.items(), key=lambda item: -sum(item[1].values()))
    for reason, cells in ranked[:_MAX_REASONS]:
        first, total = next(iter(cells)), sum(cells.values())
        share = percent(total / manifest["counts"]["missing"])
        step = columns[first]["advice"]
        yield Concern(
            "note",
            f"{counted(total, 'gap')} ({share} of all) left in {quoted_list(cells)}: {reason}.",
            "Leave these gaps. To fill them anyway, add a step such as" if step else "",
            step or "",
        )
