"""For each column, a blend of its mean, the linear model, neighbours and boosted trees."""
