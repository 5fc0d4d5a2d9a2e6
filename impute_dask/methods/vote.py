from functools import partial
from typing import Any, ClassVar, Literal

from pydantic import Field

from impute_dask.methods.protocol.modelled import Composed, Donors, Draw, MaxRows
from impute_dask.models.chained.estimator import ChainedEquations, by_kind
from impute_dask.models.chained.samplers import Matching
from impute_dask.models.estimator import Estimator, SampleSize
from impute_dask.models.learners.regression import fit_regression
from impute_dask.models.learners.voting import fit_voting


class Vote(Composed):
    """Let neighbours, a support vector machine, naive Bayes and logistic regression pick a class.

    The four err in different ways, so their vote is steadier than any one. Numbers are predicted
    by linear regression, in the same chained equations. The saved model holds real rows.
    """

    name = "vote"
    example: ClassVar[dict[str, Any]] = {"sweeps": 2}

    voting: Literal["soft", "hard"] = Field(
        "soft", description="Average the four's probabilities, or count their first choices."
    )
    sweeps: int = Field(3, ge=1, le=100, description="How often each column is fitted anew.")
    max_rows: MaxRows = None
    draw: Draw = False
    donors: Donors = 5

    def estimator(self) -> Estimator:
        return ChainedEquations(
            sample=SampleSize(self.max_rows, 300_000, 3_000, 20_000),
            learner=by_kind(fit_regression, partial(fit_voting, is_hard=self.voting == "hard")),
            sweeps=self.sweeps,
            sampler=Matching(self.donors),
            draw=self.draw,
        )
