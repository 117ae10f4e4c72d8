"""Fitting one model to the partitions of a Dask frame. Dask is imported only when it is needed.

A subsample of bounded size gives the factor levels, the bases and the starting values. Every number
that is reported comes from sums over all rows.
"""

from drift_formula.partitioned.fit import estimate_by_sums
from drift_formula.partitioned.reading import Source, read

__all__ = ["Source", "estimate_by_sums", "read"]
