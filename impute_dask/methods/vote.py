from functools import partial
from typing import Any, ClassVar, Literal

from pydantic import Field

from impute_dask.methods.protocol.chained import Chained
from impute_dask.models.chained.fitting import ChainSettings
from impute_dask.models.learners.voting import fit_voting
from impute_dask.stats.data import Data


class Vote(Chained):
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

    def plan(self, data: Data) -> ChainSettings:
        learner = partial(fit_voting, is_hard=self.voting == "hard")
        rows = self.sample_size(data, 300_000, 3_000, 20_000)
        return ChainSettings(learner, self.sweeps, rows, self.draw, self.donors)
