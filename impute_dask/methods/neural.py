from functools import partial
from typing import Annotated, Any, ClassVar

from pydantic import Field

from impute_dask.methods.protocol.modelled import Composed, Donors, Draw, MaxRows
from impute_dask.models.chained.estimator import ChainedEquations, by_kind
from impute_dask.models.chained.samplers import Matching
from impute_dask.models.estimator import Estimator, SampleSize
from impute_dask.models.learners.network import fit_network


class Neural(Composed):
    """Predict each column with a multi-layer network, in chained equations.

    It suits categories that depend on many columns at once, and smooth curves. It needs thousands
    of rows to beat `mice`.
    """

    name = "neural"
    example: ClassVar[dict[str, Any]] = {"layers": [8], "epochs": 3, "sweeps": 2}

    layers: list[Annotated[int, Field(ge=1, le=2048)]] = Field(
        [64, 32], min_length=1, max_length=8, description="The width of each hidden layer."
    )
    epochs: int = Field(
        60, ge=1, le=10_000, description="The most epochs. Training ends when it stops gaining."
    )
    sweeps: int = Field(3, ge=1, le=100, description="How often each network is trained anew.")
    max_rows: MaxRows = None
    draw: Draw = False
    donors: Donors = 5

    def estimator(self) -> Estimator:
        return ChainedEquations(
            sample=SampleSize(self.max_rows, 300_000, 3_000, 30_000),
            learner=by_kind(partial(fit_network, layers=self.layers, epochs=self.epochs)),
            sweeps=self.sweeps,
            sampler=Matching(self.donors),
            draw=self.draw,
        )
