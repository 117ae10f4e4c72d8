import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from drift_formula import DataError, drift, load


@pytest.fixture(scope="module")
def normal_fit(data):
    return drift("y | x + g | z ~ normal", data).fit()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def normal_at(results, x, z):
    b = results.params
    return stats.norm(b["Intercept"] + b["x"] * x, np.exp(b["scale:Intercept"] + b["scale:z"] * z))


@pytest.mark.parametrize(
    ("which", "truth"),
    [
        (None, lambda d, y: d.pdf(y)),
        ("cdf", lambda d, y: d.cdf(y)),
        ("hazard", lambda d, y: d.pdf(y) / d.sf(y)),
        ("log_cumhazard", lambda d, y: np.log(-d.logsf(y))),
    ],
)
def test_each_complete_row_has_its_own_curve(normal_fit, curves, which, truth):
    new = pd.DataFrame({"x": [0.2, np.nan, 0.9], "z": 0.5, "g": "early"}, index=["a", "b", "c"])
    (ax,) = normal_fit.plot_distribution(new, which, at=np.linspace(0, 3, 20)).axes
    assert legend(ax) == ["a", "c"]
    for line, x in zip(curves(ax), [0.2, 0.9], strict=True):
        assert_allclose(
            line.get_ydata(), truth(normal_at(normal_fit, x, 0.5), line.get_xdata()), 1e-6
        )


def test_centiles_hold_the_other_columns_where_the_title_says(normal_fit, curves):
    held = pd.DataFrame({"z": [0.25], "g": ["early"]})
    (ax,) = normal_fit.plot_distribution(held, along="x", at=[0.1, 0.9]).axes
    assert ax.get_title() == "at g = early, z = 0.25"
    for line, level in zip(curves(ax), [0.1, 0.9], strict=True):
        assert_allclose(line.get_ydata(), normal_at(normal_fit, line.get_xdata(), 0.25).ppf(level))


def test_ridges_move_with_the_covariate(normal_fit, curves):
    ridges = curves(normal_fit.plot_distribution(which="ridgeline", along="x").axes[0])
    modes = [line.get_xdata()[line.get_ydata().argmax()] for line in reversed(ridges)]
    assert (np.diff(modes) > 0).all()
    assert modes[-1] - modes[0] == pytest.approx(normal_fit.params["x"], abs=0.1)


def test_a_censored_response_gets_survival_curves_within_follow_up(fire_fit, fires, curves):
    (ax,) = fire_fit.plot_distribution().axes
    low, middle, high = (line.get_ydata() for line in curves(ax))
    assert ax.get_ylabel() == "survival probability"
    assert ax.get_xlim()[1] == fires.time.max()
    assert (low <= middle).all()
    assert (middle <= high).all()


def test_class_probabilities_sum_to_one(data, curves):
    results = drift("grade | x ~ polr", data).fit()
    (along,) = results.plot_distribution(along="x").axes
    assert legend(along) == ["low", "mid", "high"]
    assert_allclose(sum(line.get_ydata() for line in curves(along)), 1)
    (rows,) = results.plot_distribution(data[:2]).axes
    assert_allclose([line.get_ydata() for line in curves(rows)], results.predict(data[:2]))


def test_counts_have_their_mass_at_the_integers(data, curves):
    (ax,) = drift("visits | x ~ count", data).fit().plot_distribution(data[:1]).axes
    (dots,) = curves(ax)
    assert (dots.get_xdata() % 1 == 0).all()
    assert dots.get_ydata().sum() == pytest.approx(1, abs=0.005)


def test_of_many_rows_fifty_are_drawn_and_the_title_says_so(normal_fit, data, curves):
    (ax,) = normal_fit.plot_distribution(data).axes
    assert (len(curves(ax)), ax.get_title()) == (50, "50 of 500 rows")


def test_lagged_rows_keep_their_own_history(data, curves):
    results = drift("y | lags(y, 3) ~ normal", data, time="day").fit()
    at = np.linspace(-1, 3, 9)
    (ax,) = results.plot_distribution(at=at).axes
    assert_allclose(
        [line.get_ydata() for line in curves(ax)], results.predict(data, "density", at)[-3:]
    )
    with pytest.raises(ValueError, match="history"):
        results.plot_distribution(along="y")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"which": "densty"}, "Did you mean 'density'"),
        ({"which": "centiles"}, "along="),
        ({"along": "visits"}, "Choose from: x, g, z"),
    ],
)
def test_a_wrong_request_is_explained_and_leaves_no_figure(normal_fit, options, message):
    with pytest.raises(ValueError, match=message):
        normal_fit.plot_distribution(**options)
    assert not plt.get_fignums()


def test_along_takes_one_row(normal_fit, data):
    with pytest.raises(DataError, match="one row"):
        normal_fit.plot_distribution(data, along="x")


def test_a_stratified_model_saved_without_rows_is_drawn_from_new_ones(data, curves, tmp_path):
    results = drift("y | x + strata(g) ~ boxcox", data).fit()
    results.save(tmp_path / "model")
    loaded, row = load(tmp_path / "model"), data[["g"]][:1]
    own, theirs = (one.plot_distribution(row, along="x").axes[0] for one in (results, loaded))
    assert_allclose(curves(own)[0].get_ydata(), curves(theirs)[0].get_ydata())
    assert len(loaded.plot_diagnostics(data).axes) == 3
    with pytest.raises(ValueError, match="data=True"):
        loaded.plot_distribution(along="g")


def test_the_survival_function_of_an_amount_is_not_called_survival(data, curves):
    amounts = data.assign(cost=np.random.default_rng(0).gamma(2, np.exp(data.x / 2)))
    gamma, weibull = (drift(f"cost | x ~ {name}", amounts).fit() for name in ("gamma", "weibull"))
    assert weibull.plot_distribution(which="survival").axes[0].get_ylabel().startswith("survival")
    for figure in gamma.plot_distribution(which="survival"), gamma.plot_average("survival"):
        assert figure.axes[0].get_ylabel() == "probability of a higher value"
        falling = curves(figure.axes[0])[0].get_ydata()
        assert falling[0] > 0.95 and falling[-1] < 0.02
