"""Each group's random effects in order of size, with their limits."""

from collections.abc import Iterator

import pandas as pd

from drift_formula.plots import marks, style


def caterpillars(effects: pd.DataFrame, label: str, scale: marks.Scale) -> Iterator[style.Panel]:
    """A panel for each effect of a term."""
    several = effects["effect"].nunique() > 1
    for name, own in effects.groupby("effect", sort=False):
        ranked = own.sort_values("estimate", ascending=False, kind="stable")
        band = ranked[["estimate", "lower", "upper"]].to_numpy()
        title = f"{label}: {name}" if several else label
        yield marks.levels_panel(list(ranked.index), {"": band}, scale, title)
