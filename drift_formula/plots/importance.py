"""The order of many terms' panels."""

from matplotlib.axes import Axes

from drift_formula.exceptions import DataError, warn
from drift_formula.fitted.base import Results
from drift_formula.fitted.views import TermView
from drift_formula.plots.style import GREY, Panel

MOST_TERMS = 24  # of each part: six rows of panels
MOST_PROFILES = 4  # of a network: one row


def by_size(results: Results, views: list[TermView]) -> tuple[list[TermView], dict[str, float]]:
    """The views to draw, most important first, and each one's importance."""
    fitted = results.fitted_model
    try:
        sizes = results.importance().to_dict()
    except DataError:  # a loaded model may have neither the importances nor the rows
        return views, {}
    views = sorted(views, key=lambda view: -sizes.get(view.label, 0))
    most = MOST_TERMS if fitted.encoder.dotted else None
    shown = [
        view
        for part in fitted.encoder.parts
        for view in [v for v in views if v.part == part][:most]
    ]
    if len(shown) < len(views):
        warn(
            f"The {len(shown)} most important of {len(views)} terms are drawn. For others, name "
            "them, as in plot_effects(list(results.importance().index)).",
            UserWarning,
        )
    return shown, sizes


def with_importance(panel: Panel, size: float) -> Panel:
    """Each panel has a range of its own, so this tells a large effect from a magnified one."""

    def draw(ax: Axes) -> None:
        panel.draw(ax)
        ax.set_title(ax.get_title(), fontsize="medium", pad=14)
        place = 0.5, 1.01, f"importance {size:.3g}"
        ax.text(*place, transform=ax.transAxes, ha="center", fontsize="x-small", color=GREY)

    return Panel(draw, panel.height)
