"""imbalanced-learn's samplers, at their defaults."""

import pandas as pd
from imblearn.over_sampling import SMOTE, RandomOverSampler
from imblearn.under_sampling import RandomUnderSampler

from benchmarks.peers.frames import Peer, on_frame


def _resampled(sampler) -> Peer:
    def change(frame: pd.DataFrame) -> pd.DataFrame:
        rows, labels = sampler.fit_resample(frame.drop(columns="label"), frame["label"])
        return rows.assign(label=labels)

    return on_frame(change)


random_over_sampler = _resampled(RandomOverSampler(random_state=0))
random_under_sampler = _resampled(RandomUnderSampler(random_state=0))
smote = _resampled(SMOTE(random_state=0))
