"""Low-rank completion of a tall table, without ever holding a factor for each row.

Every method here minimises a function of the completed table's singular values, and those follow
from its columns-by-columns Gram matrix. So a sweep folds each row into the column factors, adds up
the Gram matrix, and shrinks its spectrum. The methods differ only in their `Shrink`.
"""
