"""The table of terms that formulaic does not encode. No other module tests a term's name."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class TermKind:
    """``module`` is the file of ``terms/`` whose ``learn`` builds the term from the training rows.

    A term ``enters`` its part as columns with coefficients, as an offset, or through the flow.
    A ``curve`` is one variable's whole smooth main effect, to which surfaces beside it give way.
    """

    name: str
    module: str = ""
    enters: Literal["columns", "offset", "flow"] = "columns"
    curve: bool = False


KINDS = {
    kind.name: kind
    for kind in (
        TermKind("nb", "neural", curve=True),
        TermKind("nb2", "neural"),
        TermKind("s", "spline", curve=True),
        TermKind("te", "spline"),
        TermKind("re", "random_effects"),
        TermKind("deep", "deep"),
        TermKind("lags", "lags"),
        TermKind("offset", enters="offset"),
        TermKind("strata", "strata", enters="flow"),
        TermKind("joint", "joint", enters="flow"),
    )
}
