"""What people write in pandas for skipping, substituting and series."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

Peer = Callable[[Path, Path], None]


def on_frame(change: Callable[[pd.DataFrame], pd.DataFrame]) -> Peer:
    def peer(source: Path, target: Path) -> None:
        change(pd.read_parquet(source)).to_parquet(target, compression="zstd", index=False)

    return peer


def _holed(frame: pd.DataFrame) -> list[str]:
    return list(frame.columns[frame.isna().any()])


def _by_sensor(fill: Callable[..., pd.DataFrame]) -> Peer:
    def change(frame: pd.DataFrame) -> pd.DataFrame:
        ordered, columns = frame.sort_values("at", kind="stable"), _holed(frame)
        filled = fill(ordered.set_index("at").groupby("sensor")[columns])
        frame[columns] = filled.set_axis(ordered.index)
        return frame

    return on_frame(change)


dropna = on_frame(pd.DataFrame.dropna)
dropna_columns = on_frame(lambda frame: frame.dropna(axis=1))
fillna = on_frame(lambda frame: frame.fillna({"amount0": frame["amount3"]}))
ffill = _by_sensor(lambda groups: groups.ffill())
bfill = _by_sensor(lambda groups: groups.bfill())
interpolate = _by_sensor(
    lambda groups: groups.transform(lambda part: part.interpolate("time", limit_area="inside"))
)
rolling = _by_sensor(
    lambda groups: groups.transform(lambda part: part.fillna(part.rolling(5, 1, True).mean()))
)


def _drawn(column: pd.Series, rng: np.random.Generator) -> pd.Series:
    if (gaps := column.isna()).all():
        return column
    draws = column[~gaps].sample(gaps.sum(), replace=True, random_state=rng)
    return column.fillna(draws.set_axis(column.index[gaps]))


@on_frame
def sample(frame: pd.DataFrame) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    return frame.assign(**{name: _drawn(frame[name], rng) for name in _holed(frame)})


@on_frame
def sample_by_group(frame: pd.DataFrame) -> pd.DataFrame:
    rng, groups = np.random.default_rng(0), frame.groupby("sensor")
    return frame.assign(**{name: groups[name].transform(_drawn, rng) for name in _holed(frame)})
