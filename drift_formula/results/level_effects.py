"""The table of a random term's levels."""

from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class LevelEffects(pd.DataFrame):
    """A DataFrame whose ``plot()`` is a caterpillar plot. Any derived one is plain."""

    _metadata: ClassVar[list[str]] = ["_label", "_scale"]
    _label: str
    _scale: str

    @classmethod
    def of(cls, table: pd.DataFrame, label: str, scale: str) -> "LevelEffects":
        found = cls(table)
        found._label, found._scale = label, scale
        return found

    def plot(self, ax: Any = None) -> "Figure":  # type: ignore[override]
        """The levels in order of size with their limits, in a panel for each effect."""
        from drift_formula.plots import marks, style
        from drift_formula.plots.marks import caterpillars

        return style.draw(list(caterpillars(self, self._label, marks.Scale(self._scale))), ax)
