import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from drift_formula import drift
from drift_formula.plots.diagnostics import rootogram


def frequencies(ax):
    """Those seen and those expected."""
    seen = np.array([bar.get_height() for bar in ax.containers[0]])
    return seen**2, ax.lines[-1].get_ydata() ** 2


def test_bars_of_the_frequencies_seen_hang_from_those_expected():
    law, ax = stats.poisson(np.linspace(1, 4, 300)), plt.gca()
    counts = law.rvs(random_state=0)
    rootogram(counts, law, np.arange(300), "y", ax)
    seen, expected = frequencies(ax)
    assert_allclose(seen, np.bincount(counts))
    assert_allclose(expected[:-1], law.pmf(np.arange(counts.max())[:, None]).sum(axis=1))
    assert_allclose([bar.get_y() + bar.get_height() for bar in ax.containers[0]], expected**0.5)


@pytest.mark.parametrize("mean", [30, 1e3, 1e7])
def test_large_counts_share_bars_and_zero_keeps_its_own(mean):
    law, ax = stats.nbinom(0.3, np.full(2000, 0.3 / (0.3 + mean))), plt.gca()
    counts = law.rvs(random_state=0)
    rootogram(counts, law, np.arange(2000), "y", ax)
    seen, expected = frequencies(ax)
    assert 15 < len(seen) <= 30
    assert seen[0] == pytest.approx(np.sum(counts == 0))
    assert_allclose([seen.sum(), expected.sum()], 2000)
    assert np.abs(seen**0.5 - expected**0.5).max() < 1.6


@pytest.mark.parametrize("model", ["count", "poisson"])
def test_the_rootogram_is_left_out_only_if_the_callers_axes_are_too_few(data, model):
    fit = drift(f"visits | x ~ {model}", data).fit()
    assert fit.plot_diagnostics().axes[2].get_title() == "Hanging rootogram"
    (_, few), (_, enough) = plt.subplots(1, 3), plt.subplots(1, 4)
    fit.plot_diagnostics(ax=few)
    fit.plot_diagnostics(ax=enough)
    assert few[2].get_xlabel() == enough[3].get_xlabel() == "x"
    assert enough[2].get_title() == "Hanging rootogram"
