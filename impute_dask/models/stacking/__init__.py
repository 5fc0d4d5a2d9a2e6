"""For each column, a stack of its mean, the linear model, neighbours and boosted trees."""
