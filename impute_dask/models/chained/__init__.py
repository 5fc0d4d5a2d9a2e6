"""Multivariate imputation by chained equations (van Buuren and Groothuis-Oudshoorn, 2011)."""
