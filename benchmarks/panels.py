"""Measures `auto` on tables of entities over time.

    python -m benchmarks.panels accuracy TABLE.parquet ENTITY TIME [GAPS]...
    python -m benchmarks.panels scale FOLDER ROWS ENTITIES [--workers N] [--memory-limit SIZE]
    python -m benchmarks.panels picture

`accuracy` hides a fifth of the cells as `points`, `stretches` or `entities`. It scores `auto`,
which is not told the entity or the time, against interpolation and the entity's mean, and compares
the stated error with the real one. `point10`, `point50` and `stretch50` are the gaps and the score
of TSI-Bench (Du et al., 2024), for the Beijing table. `scale` times a run on daily files of
synthetic customers. `picture` draws docs/images/stretch.svg from the demo's data.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import impute_dask as imp
from benchmarks.accuracy import relative_error
from benchmarks.stopwatch import timed
from impute_dask import demo
from impute_dask.drawing.charts import BLUE, GREY, GRID, MUTED, ORANGE, WIDE, Canvas
from impute_dask.table.numbers import is_number

Masks = dict[str, np.ndarray]

_HIDDEN, _LEVELS, _LONGEST = 0.2, 50, 48
_BEIJING = {"point10": 0.1, "point50": 0.5, "stretch50": 0.5}
_DAY, _BEIJING_STRETCH = 24, 18


def without(table: pa.Table, masks: Masks) -> pa.Table:
    names = table.column_names
    cells = [pc.if_else(masks[n], None, table[n]) if n in masks else table[n] for n in names]
    return pa.table(cells, schema=table.schema)


def hide(table: pa.Table, entity: str, clock: str, gaps: str) -> Masks:
    rng, rows, masks = np.random.default_rng(0), len(table), {}
    order = pc.sort_indices(table, [(entity, "ascending"), (clock, "ascending")]).to_numpy()
    sizes = pc.value_counts(table[entity].take(order)).field("counts").to_numpy()
    longest = int(np.clip(rows / len(sizes) / 3, 2, _LONGEST))
    for name, cells in zip(table.column_names, table.columns, strict=True):
        most = rows if is_number(cells.type) else _LEVELS
        is_known = cells.null_count <= 0.8 * rows and not pa.types.is_temporal(cells.type)
        if name in (entity, clock) or not (
            is_known and 1 < len(cells.drop_null().unique()) <= most
        ):
            continue
        lengths = rng.integers(1, longest + 1, rows) if gaps == "stretches" else np.ones(rows, int)
        lengths = sizes if gaps == "entities" else lengths
        masks[name] = np.empty(rows, bool)
        masks[name][order] = np.repeat(rng.random(len(lengths)) < _HIDDEN, lengths)[:rows]
    return masks


def hide_as_tsi_bench(table: pa.Table, gaps: str) -> Masks:
    rng, rows, masks = np.random.default_rng(0), len(table), {}
    for name in (field.name for field in table.schema if is_number(field.type)):
        if gaps == "stretch50":
            since = np.arange(_DAY) - rng.integers(0, _DAY - _BEIJING_STRETCH, (rows // _DAY, 1))
            is_hit = rng.random((rows // _DAY, 1)) < _BEIJING[gaps] * _DAY / _BEIJING_STRETCH
            masks[name] = (is_hit & (since >= 0) & (since < _BEIJING_STRETCH)).ravel()
        else:
            masks[name] = rng.random(rows) < _BEIJING[gaps]
    return masks


def tsi_bench_error(truth: pa.Table, masks: Masks, filled: pa.Table) -> float:
    """The mean absolute error in the last ten months, over each station's early deviation."""
    stations, errors = len(truth["station"].unique()), []
    times = truth["time"].to_numpy().reshape(stations, -1)[0]
    early, late = times < np.datetime64("2015-07-01"), times >= np.datetime64("2016-05-01")
    for name, mask in masks.items():
        real, found = (table[name].to_numpy().reshape(stations, -1) for table in (truth, filled))
        scaled = np.abs(found - real) / np.nanstd(real[:, early], axis=1, keepdims=True)
        errors.append(scaled[mask.reshape(stations, -1) & late & ~np.isnan(real)])
    return float(np.concatenate(errors).mean())


def honesty(truth: pa.Table, result: imp.Result) -> str:
    """Over the numbers: the median of the stated over the real error, and the 90% coverage."""
    audit, ratios, covered = pq.read_table(result.audit), [], []
    audit = audit.filter(pc.field("uncertainty").is_valid())
    filled = pq.read_table(result.data)
    for name, stated in result.manifest["steps"][0]["held_out"].items():
        records = audit.filter(pc.field("column") == name)
        if is_number(truth[name].type) and len(records):
            real, found = (t[name].take(records["row"]).to_numpy() for t in (truth, filled))
            errors = np.abs(found - real)[is_known := ~np.isnan(real)]
            if errors.any():
                ratios.append(stated["error"] / np.sqrt(np.mean(errors**2)))
                covered.append(
                    np.mean(errors <= 1.645 * records["uncertainty"].to_numpy()[is_known])
                )
    low, middle, high = np.quantile(ratios, [0.25, 0.5, 0.75])
    return (
        f"stated/real {middle:.2f} (quartiles {low:.2f}-{high:.2f}), covered {np.mean(covered):.1%}"
    )


def accuracy(path: Path, entity: str, clock: str, gaps: str) -> None:
    truth = pq.read_table(path)
    masks = hide_as_tsi_bench(truth, gaps) if gaps in _BEIJING else hide(truth, entity, clock, gaps)
    holed, names = without(truth, masks), list(masks)

    by_mean, plain = [{"method": "mean", "columns": names}], {"infer": False}

    def score(filled: pa.Table) -> str:
        # A gap that is left counts as the mean or mode.
        filled = imp.impute(filled.select(names), recipe={"steps": by_mean} | plain)
        if gaps in _BEIJING:
            return f"{tsi_bench_error(truth, masks, filled):.4f}"
        return f"{relative_error(truth.select(names), holed, filled):.3f}"

    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(holed, source := Path(folder, "in.parquet"), row_group_size=65_536)
        started = time.process_time()
        result = imp.run(source, Path(folder, "out"), method="auto", columns=names, workers=1)
        seconds, context = time.process_time() - started, result.manifest["steps"][0].get("context")
        own = f"auto {score(pq.read_table(result.data))} in {seconds:.1f} CPU s"
        own += f", {honesty(truth, result)}"
    steps = [{"method": method, "columns": names} for method in ("interpolate", "locf", "nocb")]
    ranks = pc.rank(holed[clock], tiebreaker="dense")  # text, such as a grade, goes by alphabet
    ordered = (
        holed
        if pa.types.is_primitive(holed[clock].type)
        else holed.drop(clock).append_column(clock, ranks)
    )
    line = imp.impute(ordered, recipe={"entity": [entity], "time": clock, "steps": steps} | plain)
    level = imp.impute(holed, recipe={"steps": [by_mean[0] | {"by": entity}]} | plain)
    found = context["summary"] if context else "no context"
    peers = f"interpolation {score(line)}, entity's mean {score(level)}"
    print(f"{path.stem}, {gaps}: {own}; {peers}; {found}", flush=True)


def scale(folder: Path, rows: int, entities: int, options: list[str]) -> None:
    """Each file is a day of all customers, so no entity's rows lie together."""
    rng, (source, output) = np.random.default_rng(0), (folder / "in", folder / "out")
    level, state = rng.normal(size=(2, 4, entities))
    for day in range(rows // entities):
        state = 0.9 * state + 0.3 * (rng.normal(size=state.shape) + rng.normal(size=entities))
        values = (50 + 10 * (level + state + 0.2 * rng.normal(size=state.shape))).round(2)
        gaps = rng.random(values.shape) < 0.05
        table = pa.table(
            {
                "customer_id": np.arange(entities),
                "date": np.full(entities, np.datetime64("2024-01-01") + day),
            }
            | {f"x{j}": pa.array(values[j], mask=gaps[j]) for j in range(len(values))}
        )
        source.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, source / f"part-{day}.parquet")
    seconds, megabytes = timed(
        [sys.executable, "-m", "impute_dask", "run", source, output, "--overwrite", *options]
    )
    found = pq.read_table(output / "data" / f"part-{day}.parquet")["x0"].to_numpy()
    error = np.sqrt(np.mean((found - values[0])[gaps[0]] ** 2))
    context = json.loads((output / "manifest.json").read_text())["steps"][0].get("context", {})
    cost = f"{seconds:.0f} s, {megabytes:.0f} MB"
    print(f"{rows:,} rows: {cost}, last day's RMSE {error:.2f}; {context.get('summary')}")


def picture(start: int = 4_440, hidden: int = 72, around: int = 36) -> None:
    truth = pq.read_table(demo.WEATHER).sort_by("time_hour")
    rows = np.flatnonzero(truth["origin"].to_numpy() == "EWR")[
        start - around : start + hidden + around
    ]
    mask = np.isin(np.arange(len(truth)), rows[around:-around])
    holed = without(truth, dict.fromkeys(("temp", "dewp", "humid"), mask))
    line = imp.impute(holed, "interpolate", by="origin", order_by="time_hour")
    tables = {"measured": truth, "interpolation": line, "auto": imp.impute(holed, columns=["temp"])}
    curves = {name: table["temp"].to_numpy()[rows] for name, table in tables.items()}
    canvas, colours = Canvas(WIDE), {"measured": BLUE, "interpolation": GREY, "auto": ORANGE}
    low, high = (
        np.floor(curves["measured"].min() / 5) * 5,
        np.ceil(curves["measured"].max() / 5) * 5,
    )
    xs, gap = np.linspace(50, WIDE - 10, len(rows)), slice(around - 1, 1 - around)

    def heights(values: np.ndarray) -> np.ndarray:
        return 250 - (values - low) / (high - low) * 200

    canvas.box(xs[gap][0], 50, np.ptp(xs[gap]), 200, "#f3f5f8")
    for tick in np.arange(low, high + 1, 5):
        canvas.box(50, heights(tick), WIDE - 60, 1, GRID)
        canvas.label(44, heights(tick), f"{tick:.0f} °F", 44, "end", fill=MUTED)
    for x, moment in zip(xs, truth["time_hour"].take(rows).to_pylist(), strict=True):
        if moment.hour == 12:
            canvas.label(x, 266, f"{moment:%d %b}", 60, "middle", fill=MUTED)
    for name, values in curves.items():
        part = slice(None) if name == "measured" else gap
        canvas.line(
            zip(xs[part], heights(values[part]), strict=True), colours[name], stroke_width=2
        )
    title = f"Temperature at Newark in 2013, with {hidden} hours of temperature and humidity hidden"
    canvas.label(50, 12, title, WIDE)
    canvas.legend(50, 34, colours)
    (Path(__file__).parent.parent / "docs/images/stretch.svg").write_text(canvas.svg(280, title))
    print(
        {
            n: np.abs(v - curves["measured"])[around:-around].mean().round(2)
            for n, v in curves.items()
        }
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["accuracy", path, entity, clock, *kinds]:
            for kind in kinds or ["points"]:
                accuracy(Path(path), entity, clock, kind)
        case ["scale", folder, rows, entities, *options]:
            scale(Path(folder), int(rows), int(entities), options)
        case ["picture"]:
            picture()
        case _:
            sys.exit(__doc__)
