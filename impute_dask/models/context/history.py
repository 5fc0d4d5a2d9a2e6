"""What one column says of each of its own cells: neighbours in time, levels, peers and seasons.

Nothing that describes a cell depends on the cell's own value. The sizes here are empirical.
"""

from typing import NamedTuple

import numpy as np

from impute_dask.models.context.panel import Panel

GAP_KINDS = 10
ALONE = GAP_KINDS - 1
"""The kind of a cell whose entity has no other value."""
MAX_PEERS = 1_024
_MIN_GRID_DENSITY = 0.25
_MIN_MOMENTS = 24
_MOMENTS_PER_LAG = 100
_NEAREST_PEERS = 2
_JUMP_SHARE, _LEAST_MISS, _SCALE_POWER = 0.15, 0.02, 0.7


class Anchors(NamedTuple):
    """For some cells, the entity's nearest observed rows. Where a side has none, the other side's
    stands in, and where neither has, the cell's own row."""

    rows: np.ndarray
    before: np.ndarray
    after: np.ndarray
    since: np.ndarray
    until: np.ndarray
    """The distances to them in steps. NaN on a side that has none."""
    share: np.ndarray
    """How far the cell lies on the way from one to the other."""
    kind: np.ndarray
    """Which sides exist, and how far they are."""

    @classmethod
    def of(cls, panel: Panel, is_observed: np.ndarray) -> "Anchors":
        rows, times, count = panel.rows, panel.times, len(panel)
        before, after = np.full(count, -1), np.full(count, count)
        before[1:] = np.maximum.accumulate(np.where(is_observed, rows, -1))[:-1]
        after[:-1] = np.minimum.accumulate(np.where(is_observed, rows, count)[::-1])[::-1][1:]
        has_before, has_after = before >= panel.start, after < panel.entity.end
        before = np.where(has_before, before, np.where(has_after, after, rows))
        after = np.where(has_after, after, before)
        since = (times - times.take(before)).astype(np.float32)
        until = (times.take(after) - times).astype(np.float32)
        since[~has_before] = until[~has_after] = np.nan
        share = np.fmax((since + 1e-3) / (since + until + 2e-3), 0)
        near, far = np.fmin(since, until), np.fmax(since, until)
        between = (far > 1.5).astype(np.int8) + (far > 4.5) + (near > 1.5) + (near > 4.5)
        beside = np.int8(5) + (near > 1.5) + np.int8(2) * has_after
        kind = np.where(has_before & has_after, between, beside)
        kind[~(has_before | has_after)] = ALONE
        before, after = before.astype(np.int32), after.astype(np.int32)
        return cls(rows, before, after, since, until, share, kind)

    def take(self, at: np.ndarray | slice) -> "Anchors":
        return Anchors._make(part[at] for part in self)

    def line(self, series: np.ndarray) -> np.ndarray:
        """A series interpolated between the two rows. 0 for a cell that has neither."""
        early = series.take(self.before)
        line = early + self.share * (series.take(self.after) - early)
        line[self.kind == ALONE] = 0
        return line

    def departure(self, series: np.ndarray) -> np.ndarray:
        """How far another series lies, at the cell, from its own line between the same rows."""
        return series.take(self.rows) - self.line(series)


class History:
    """One numeric column of a panel, standardized, with NaN for its gaps."""

    def __init__(self, panel: Panel, values: np.ndarray) -> None:
        self.values, self.anchors = values, Anchors.of(panel, values == values)
        self.line = self.anchors.line(values)
        level, count = panel.entity.mean(values)
        self.levels = [level]
        """Means of the entity's other values: all of them, and those nearby."""
        for windows in panel.nearby:
            near, weight = windows.mean(values)
            self.levels.append(np.where(weight > 0, near, self.line))
        self.counts = [count]
        typical = np.where(values == values, (level * count + values) / (count + 1), level)
        typical *= panel.index.has_peers  # only whole series can be compared by their levels
        self.references: list[np.ndarray] = []
        """Series that this one may move with: those of other entities, groups and seasons."""
        self.surprises: list[np.ndarray] = []
        """How far the values of related rows lie from their own lines."""
        for windows in panel.keyed[1:]:
            common, count = windows.mean(values - level, 0.5)
            self.references.append(typical + common)
            self.surprises.append(windows.mean(values - self.line, 0.5)[0])
            self.counts.append(count)
        self.levels += [windows.mean(values)[0] for windows in panel.keyed[1:]]
        if panel.index.has_peers:
            common, count = panel.keyed[1].mean(values - typical)
            own = np.where(values == values, values, self.line)
            self.references[:1] = self._peers(panel, np.where(count > 0, typical + common, own))
            # An entity's offset from its peers drifts, and has its own seasons.
            offsets = values - (peers := self.references[0])
            self.levels.append(peers + (drift := panel.nearby[1].mean(offsets)[0]))
            for others in panel.seasons[:1]:
                self.references.append(peers + drift + others.mean(offsets - drift, 1)[0])
        self.references += [
            typical + others.mean(values - level, 0.5)[0] for others in panel.seasons
        ]
        self.volatility = self.peer_error = self._typical_miss(panel, self.line)
        """How far the nearby values lie from their lines, and from those bent like the peers'."""
        if panel.index.has_peers:
            self.peer_error = self._typical_miss(
                panel, self.line + self.anchors.departure(self.references[0])
            )

    def _typical_miss(self, panel: Panel, guesses: np.ndarray) -> np.ndarray:
        misses = np.abs(self.values - guesses)
        wide, count = panel.nearby[1].mean(misses)
        near, weight = panel.nearby[0].mean(misses)
        return np.where(count > 0, (near * weight + 4 * wide) / (weight + 4), 1)

    def scale(self, at: np.ndarray) -> np.ndarray:
        """Roughly, how large the cells' errors will be against that of the column."""
        anchors = self.anchors.take(at)
        jump = np.abs(self.values[anchors.after] - self.values[anchors.before])
        size = self.peer_error[at] + _JUMP_SHARE * np.where(anchors.kind == ALONE, 0, jump)
        return (size + _LEAST_MISS) ** _SCALE_POWER

    def unexplained(self, at: np.ndarray | slice) -> np.ndarray:
        """From 0, where the peers have been telling the value exactly and are there, to 1."""
        ratio = np.minimum(self.peer_error[at] / (self.volatility[at] + 1e-6), 1)
        return 1 - (1 - ratio) * np.minimum(self.counts[1][at], 1)

    def terms(self, at: np.ndarray | slice) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The regressors of the cells' distance from their line: first those that are guesses of
        that distance, and then the others."""
        anchors, line, everywhere = self.anchors.take(at), self.line[at], self.anchors
        early, late = self.values.take(anchors.before), self.values.take(anchors.after)
        # A second neighbour counts only on its own side, where it cannot be the cell itself.
        earlier = np.minimum(everywhere.before.take(anchors.before), anchors.before)
        later = np.maximum(everywhere.after.take(anchors.after), anchors.after)
        rise = np.where(anchors.since >= 0, early - self.values.take(earlier), 0)
        fall = np.where(anchors.until >= 0, late - self.values.take(later), 0)
        is_early, has_line = anchors.share < 0.5, anchors.kind != ALONE
        early, late = np.where(has_line, early - line, 0), np.where(has_line, late - line, 0)
        guesses = [np.where(is_early, early, late), np.where(is_early, late, early)]
        guesses += [level[at] - line for level in self.levels]
        guesses += [surprise[at] for surprise in self.surprises]
        others = [
            np.ones_like(line),
            line,
            np.where(is_early, rise, fall),
            np.where(is_early, fall, rise),
        ]
        for reference in self.references:
            guesses += [anchors.departure(reference), reference[at] - line]
        if (
            self.peer_error is not self.volatility
        ):  # the rest counts as far as the peers do not explain it
            unexplained = self.unexplained(at)
            others += [unexplained * term for term in (*guesses, *others)]
        return guesses, others

    def regressors(self, at: np.ndarray | slice) -> np.ndarray:
        guesses, others = self.terms(at)
        return np.array([*guesses, *others], np.float32)

    def _peers(self, panel: Panel, common: np.ndarray) -> list[np.ndarray]:
        """Each entity's regression on the others, of changes and of levels, and its closest peers.

        The weights are those of these rows, so a model holds nothing of any entity.
        """
        assert panel.moment_codes is not None
        moments, entities = panel.moment_codes, np.cumsum(panel.start == panel.rows) - 1
        shape = int(moments.max()) + 1, int(entities[-1]) + 1
        is_dense = len(panel) >= _MIN_GRID_DENSITY * shape[0] * shape[1]
        if not (is_dense and shape[0] >= _MIN_MOMENTS and 1 < shape[1] <= MAX_PEERS):
            return [common] * (2 + _NEAREST_PEERS)
        cells, is_gap = moments * shape[1] + entities, np.isnan(self.values)
        gaps = self.anchors.take(np.flatnonzero(is_gap))
        has_peer = self.counts[1][gaps.rows] > 0
        totals = np.bincount(moments, common) / np.bincount(moments)
        grid = np.repeat(totals.astype(np.float32), shape[1]).reshape(shape)
        grid.ravel()[cells], reference = self.values, common
        for _ in range(2):
            grid.ravel()[cells[gaps.rows]] = (
                self.line[gaps.rows] + gaps.departure(reference) * has_peer
            )
            weights = _leave_one_out_weights(grid[2:] - grid[:-2])
            reference = (grid @ weights).take(cells)
        grid.ravel()[cells[gaps.rows]] = self.line[gaps.rows] + gaps.departure(reference) * has_peer
        if shape[0] >= _MOMENTS_PER_LAG * shape[1]:  # what reaches one entity first tells of others
            padded = np.pad(grid, ((1, 1), (0, 0)), "edge")
            lagged = np.hstack([grid, padded[:-2], padded[2:]])
            reference = (lagged @ _leave_one_out_weights(lagged[2:] - lagged[:-2], 3)).take(cells)
        mean = grid.mean(axis=0)
        by_level = (grid - mean) @ _leave_one_out_weights(grid - mean) + mean
        closest = np.argsort(-(weights - 9 * np.eye(shape[1])).round(4), axis=0, kind="stable")
        ranks = np.minimum(np.arange(_NEAREST_PEERS), shape[1] - 2)
        peers = [grid.take(cells - entities + closest[k][entities]) for k in ranks]
        is_seen = np.zeros(shape, np.float32)
        is_seen.ravel()[cells] = ~is_gap
        self.counts[1] = (is_seen @ np.abs(weights) / (np.abs(weights).sum(axis=0) + 1e-9)).take(
            cells
        )
        return [reference, by_level.take(cells), *peers]


def _leave_one_out_weights(rows: np.ndarray, lags: int = 1) -> np.ndarray:
    """In each column, the coefficients of one entity's ridge regression on the other entities.

    `rows` has a column for each entity, and then for each entity at each further lag.
    """
    # Soft limits keep a few extreme moments from deciding the weights.
    sizes = np.abs(rows).mean(axis=1, keepdims=True)
    rows = rows / np.sqrt(sizes + sizes.mean() / 4 + 1e-9)
    gram, (count, width) = rows.T.astype(float) @ rows, rows.shape
    penalty = (1e-3 + width / count) * np.trace(gram) / width + 1e-9
    precision = np.linalg.inv(gram + penalty * np.eye(width))
    own = np.arange(width).reshape(lags, -1).T
    blocks = precision[own[:, :, None], own[:, None, :]]
    weights = np.eye(width)[own[:, 0]] - np.linalg.solve(blocks, precision[own])[:, 0]
    return weights.T.astype(np.float32)
