"""Finds what only whole stretches of rows show. The thresholds are empirical."""

from dataclasses import replace

import numpy as np

from impute_dask.models.context.discovery import SCORED_COLUMNS, correlations_of
from impute_dask.models.context.history import MAX_PEERS
from impute_dask.models.context.panel import Panel, PanelIndex
from impute_dask.models.features import Features
from impute_dask.table import numbers
from impute_dask.table.batch import Batch

_DAY = 86_400.0
_CALENDAR = _DAY, 7 * _DAY, 365.2425 * _DAY
_COUNTED_CYCLES = 4, 7, 12, 24, 48, 52, 96, 168, 288, 365
"""The usual cycles of a time that is a plain number, in steps."""
_MAX_CYCLES = 2
_MIN_CYCLE_CORRELATION = 0.08
_MIN_PEER_ROWS = 48


def refined(index: PanelIndex, rows: Batch, features: Features) -> PanelIndex:
    """With the step, the cycles and the peers that whole stretches of rows show."""
    panel = Panel(index, rows)
    steps = np.diff(panel.times)[panel.start[1:] == panel.start[:-1]]
    if index.clock is None or not (steps > 0).any():
        return index
    clock, step = index.clock, float(np.median(steps[steps > 0]))
    entities, length = len(np.unique(panel.start)), float(np.median(panel.end - panel.start))
    has_peers = 1 < entities <= MAX_PEERS and length >= _MIN_PEER_ROWS and not index.past_only
    # Peers tell better than any group which entities move together.
    groups = [key for key in index.groups if not (has_peers and index.time in key)]
    index = replace(index, step=step, has_peers=has_peers, groups=groups)
    panel = Panel(index, rows)
    lengths = [cycle / step for cycle in _CALENDAR] if clock.is_calendar else _COUNTED_CYCLES
    span = np.median(panel.times[panel.end - 1] - panel.times[panel.start])
    longest = span / 1.5 if clock.is_calendar else span / 5
    series = [
        f.standard(numbers.floats(rows[f.name])[panel.order])
        for f in features.members
        if f.levels is None
    ]
    changes = [np.diff(np.clip(cells, -5, 5), prepend=np.nan) for cells in series[:SCORED_COLUMNS]]
    changes = [np.where(panel.start == panel.rows, np.nan, cells) for cells in changes]
    seasons = {float(cycle): panel.season(cycle) for cycle in lengths if 3 <= cycle <= longest}
    found: list[float] = []
    while seasons and changes and len(found) < _MAX_CYCLES:
        means = {cycle: [s.mean(cells, 1)[0] for cells in changes] for cycle, s in seasons.items()}
        scores = {}
        for cycle, expected in means.items():
            both = np.vstack([np.column_stack(changes), np.column_stack(expected)])
            scores[cycle] = correlations_of(both, panel.rows, panel.rows + len(panel)).max()
        if scores[best := max(scores, key=scores.__getitem__)] < _MIN_CYCLE_CORRELATION:
            break
        found.append(best)
        del seasons[best]
        changes = [cells - mean for cells, mean in zip(changes, means[best], strict=True)]
    return replace(index, cycles=found)
