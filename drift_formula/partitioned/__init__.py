"""One fit over the partitions of a Dask frame. Dask is imported only once there is such a frame.

A bounded sample of the rows gives the levels, the bases and a start. Sums over all rows give every
number that is reported.
"""

from drift_formula.partitioned.reading import Source, read
from drift_formula.partitioned.summed_fit import estimate_by_sums

__all__ = ["Source", "estimate_by_sums", "read"]
