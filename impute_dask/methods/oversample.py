from impute_dask.methods.protocol.rebalancing import Adding


class Oversample(Adding):
    """Repeat rows of the smaller classes of the target, until each is as large as the largest.

    For training data only, after the test rows were set aside. A model can learn the copies by
    heart, and it overrates the chances of rare classes (van den Goorbergh et al., 2022).
    """

    name = "oversample"
