"""The predictors of a panel's gaps, in three rounds.

1. A column that is constant within an entity or a group is copied there.
2. Each number is smoothed from its own column: every cell gets a leave-one-out guess.
3. A joint normal model of the values and those guesses completes each row.

A gap's predictors are then its column's history, and how related columns moved around it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from impute_dask.models.context.history import ALONE, Anchors, History
from impute_dask.models.context.panel import Panel
from impute_dask.models.context.ridge import predict_ridges
from impute_dask.models.context.scale import Scale
from impute_dask.models.features import ByFeature, Feature, Features
from impute_dask.models.gaussian.joint import JointModel
from impute_dask.table.stored import stored
from impute_dask.threads import blocks, thread_map

CELLS_AT_ONCE = 8_192
_RELATED_NUMBERS = 10
_RELATED_CLASSES = 4
_MOVING_NUMBERS = 6
"""Of so many the trees also see the movements."""
_COMMON_CLASSES = 3
_RATIOS = 3
_RATIO_PRIOR = 0.1
"""In rows of average size."""
ERROR_INPUTS = 6


class NumberInputs(NamedTuple):
    """The last axis of each array runs over the gaps."""

    line: np.ndarray
    kinds: np.ndarray
    scales: np.ndarray
    terms: np.ndarray
    """Of the regression."""
    inputs: np.ndarray
    """Of the trees. The first `ERROR_INPUTS` grow with the error."""
    guesses: int
    """So many of the first terms are guesses of the distance from the line."""

    @classmethod
    def join(cls, parts: Iterable["NumberInputs"]) -> "NumberInputs":
        *arrays, guesses = zip(*parts, strict=True)
        return cls._make([*map(np.hstack, arrays), guesses[0]])


@stored("context-encoder", "features scales constants smoothers joint")
class Encoder:
    """What `Inputs` needs of a fit."""

    features: Features
    scales: list[Scale]
    constants: dict[int, list[int]]
    """For some features, the positions in `Panel.keyed` of the keys within which it is constant."""
    smoothers: ByFeature
    joint: JointModel | None = None

    @cached_property
    def numbers(self) -> list[int]:
        return np.flatnonzero(~self.features.is_category).tolist()

    def joint_features(self) -> Features:
        """The features on their modelled scale, and after them each number's smoothed guess."""
        members = [replace(feature, center=0.0, scale=1.0) for feature in self.features.members]
        guesses = [Feature(f"smoothed {j}", members[j].predicts) for j in self.numbers]
        return Features(members + guesses)

    def related(self, j: int) -> tuple[list[int], list[int]]:
        """The numbers and the categories that tell most about a feature."""
        assert self.joint is not None
        owners = np.append(np.arange(len(self.features)), self.numbers).astype(int)
        ranked = [k for k in dict.fromkeys(owners[self.joint.related[j]].tolist()) if k != j]
        classes = [k for k in ranked if self.features.is_category[k]]
        return [k for k in ranked if k not in classes][:_RELATED_NUMBERS], classes[
            :_RELATED_CLASSES
        ]


class Inputs:
    """One panel's values and what is derived from them. A fit sets `encoder` round by round."""

    def __init__(self, encoder: Encoder, panel: Panel, natural: np.ndarray) -> None:
        """`natural` is `Features.matrix` in the panel's order."""
        self.encoder, self.panel = encoder, panel
        self.copies = {j: copied(panel, natural[j], keys) for j, keys in encoder.constants.items()}
        self.values = np.empty(natural.shape, np.float32)
        for j, (feature, scale) in enumerate(
            zip(encoder.features.members, encoder.scales, strict=True)
        ):
            self.values[j] = scale.forward(feature, self.copies.get(j, natural[j]))
        histories = thread_map(lambda j: History(panel, self.values[j]), encoder.numbers)
        self.histories = dict(zip(encoder.numbers, histories, strict=True))

    def anchors(self, j: int) -> Anchors:
        if j in self.histories:
            return self.histories[j].anchors
        return Anchors.of(self.panel, ~np.isnan(self.values[j]))

    @cached_property
    def smoothed(self) -> ByFeature:
        def smooth(j: int) -> np.ndarray:
            history, guesses = self.histories[j], self.histories[j].line.copy()
            for at in blocks(len(guesses), CELLS_AT_ONCE):
                terms = history.regressors(at)
                guesses[at] += predict_ridges(
                    self.encoder.smoothers[j], terms, history.anchors.kind[at]
                )
            return guesses

        return dict(zip(self.histories, thread_map(smooth, self.histories), strict=True))

    def joint_matrix(self, rows: np.ndarray) -> np.ndarray:
        return np.array([part[rows] for part in (*self.values, *self.smoothed.values())], float)

    def complete(self) -> Self:
        """Sets `completed`: the values with each gap at the joint model's guess, and its error."""
        joint, completed, errors = (
            self.encoder.joint,
            self.values.copy(),
            np.zeros_like(self.values),
        )
        assert joint is not None
        predicts = joint.features.predicts
        is_gap = np.isnan(self.values)
        incomplete = np.flatnonzero(is_gap.any(axis=0))
        for part in blocks(len(incomplete), 4 * CELLS_AT_ONCE):
            matrix = self.joint_matrix(rows := incomplete[part])
            matrix[~predicts] = np.nan
            whole, spread = joint.complete_with_errors(matrix, np.arange(len(rows)))
            for j in range(len(completed)):
                at = np.flatnonzero(is_gap[j, rows])
                if j in self.histories:
                    completed[j, rows[at]] = joint.number(j, whole, at)
                    errors[j, rows[at]] = joint.error(j, spread, at)
                else:
                    shares = joint.shares(j, whole, at).round(6)
                    completed[j, rows[at]], errors[j, rows[at]] = shares.argmax(1), shares.max(1)
        self.completed = completed, errors
        return self

    def of_number(self, j: int, rows: np.ndarray) -> Iterator[NumberInputs]:
        """The inputs of some gaps, block by block."""
        history, (completed, errors) = self.histories[j], self.completed
        numbers, classes = self.encoder.related(j)
        ratios = [guess for k in numbers[:_RATIOS] for guess in self._ratios(j, k, rows)]
        for part in blocks(len(rows), CELLS_AT_ONCE) or [slice(0)]:
            anchors, line = history.anchors.take(at := rows[part]), history.line[at]
            (guesses, terms), smoothed = history.terms(at), self.smoothed[j][at] - line
            guesses += [
                smoothed,
                completed[j, at] - line,
                *(ratio[part] - line for ratio in ratios),
            ]
            near = np.nan_to_num(np.fmin(anchors.since, anchors.until))
            inputs = [
                errors[j, at],
                np.abs(guesses[1] - guesses[0]),
                np.abs(smoothed),
                np.log1p(near),
                history.volatility[at],
                history.peer_error[at],
            ]
            inputs += [anchors.since, anchors.until, *terms[2:5], *(n[at] for n in history.counts)]
            for reference in history.references[:1]:  # how well it was followed on either side
                inputs.append(sum(np.abs(history.values[r] - reference[r]) for r in anchors[1:3]))
                inputs[-1] = np.where(anchors.kind == ALONE, np.nan, inputs[-1])
            unexplained = history.unexplained(at) if self.panel.index.has_peers else 1
            for k in numbers:
                value, departure = completed[k, at], anchors.departure(completed[k])
                surprise, is_known = value - self.smoothed[k][at], errors[k, at] == 0
                terms += [
                    unexplained * term
                    for term in (value, departure, surprise * is_known, departure * is_known)
                ]
                if references := self.histories[k].references:
                    terms.append(unexplained * (common := anchors.departure(references[0])))
                    departure = departure - common * self.panel.index.has_peers
                moves = [departure, np.where(is_known, surprise, np.nan)]
                inputs += [value, *(moves if k in numbers[:_MOVING_NUMBERS] else ())]
            inputs += [*self._calendar(at), *(self.values[k, at] for k in classes)]
            arrays = (np.array(part, np.float32) for part in (guesses + terms, inputs))
            yield NumberInputs(
                line, anchors.kind, history.scale(at), next(arrays), next(arrays), len(guesses)
            )

    def _ratios(self, j: int, k: int, rows: np.ndarray) -> list[np.ndarray]:
        """Ratio estimates (Cochran, 1977) of one amount from another, as of hits from games played,
        by the entity's rows nearby and by all of them. Each is shrunken towards the wider one."""
        amount, base = self.encoder.scales[j], self.encoder.scales[k]
        if amount.zero is None or base.zero is None:
            return []
        sizes = np.maximum(1 - self.completed[0][k] / base.zero, 0)  # as multiples of the mean
        shares = 1 - self.values[j].astype(float) / amount.zero
        totals = np.append(0, np.cumsum(np.where(shares == shares, shares + 1j * sizes, 0)))
        ratio, guesses = 1.0, []
        for _, start, end in (self.panel.entity, self.panel.nearby[0]):
            total = totals[end[rows]] - totals[start[rows]]
            ratio = (total.real + _RATIO_PRIOR * ratio) / (total.imag + _RATIO_PRIOR)
            guesses.append((1 - ratio * sizes[rows]) * amount.zero)
        return guesses

    def of_class(self, j: int, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Some gaps' candidate classes (-1 for none or a repeat), and each candidate's inputs."""
        values, (completed, errors) = self.values[j], self.completed
        everywhere = self.anchors(j)
        anchors = everywhere.take(at)
        sources = [values[anchors.before], values[anchors.after], completed[j, at]]
        sources += [
            values[everywhere.before[anchors.before]],
            values[everywhere.after[anchors.after]],
        ]
        windows = [*self.panel.keyed, *self.panel.nearby[:1], *self.panel.seasons]
        for others in self.panel.keyed[1:]:
            sides = (rows[at] for rows in others.nearest(values == values))
            sources += [np.where(rows < 0, np.nan, values[rows]) for rows in sides]
        common = min(_COMMON_CLASSES, self.encoder.features.level_counts[j])
        sources += [np.full(len(at), level) for level in range(common)]
        asked = np.nan_to_num(np.array(sources), nan=-1).astype(np.int64)
        for k in range(1, len(asked)):
            asked[k, (asked[:k] == asked[k]).any(axis=0)] = -1
        which, cell = np.nonzero(asked >= 0)
        level = asked[which, cell]
        inputs = [level, *(source[cell] == level for source in sources[:-common])]
        for others in windows:
            inputs += list(others.shares(values, at[cell], level[None]))
        numbers, classes = self.encoder.related(j)
        shared = [anchors.since, anchors.until, errors[j, at], *self._calendar(at)]
        shared += [completed[k, at] for k in numbers[:_RELATED_CLASSES]]
        for k in classes:  # a class often changes together with another
            other = np.where(self.values[k, at] >= 0, self.values[k, at], np.nan)
            shared += [
                other,
                *(np.sign(np.abs(other - self.values[k, side])) for side in anchors[1:3]),
            ]
        return asked, np.column_stack([*inputs, *(part[cell] for part in shared)]).astype(
            np.float32
        )

    def _calendar(self, at: np.ndarray) -> list[np.ndarray]:
        """The phase of each cycle, and the row's place in its entity."""
        panel = self.panel
        phases = [panel.times[at] / cycle % 1 for cycle in panel.index.cycles]
        return [*phases, np.minimum(at - panel.start[at], 30)]


def copied(panel: Panel, values: np.ndarray, keys: list[int]) -> np.ndarray:
    """The values, with each gap copied from a row that shares one of these keys, if any has it."""
    for key in keys:
        before, after = panel.keyed[key].nearest(is_observed := values == values)
        donors = np.where(before >= 0, before, after)
        values = np.where(is_observed | (donors < 0), values, values[donors])
    return values
