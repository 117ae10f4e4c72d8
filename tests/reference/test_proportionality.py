import pytest


@pytest.mark.against("zph", "nominal")
def test_verdicts_at_five_percent_are_those_of_r(case):
    both = case.beside("pvalues", case.results.check_proportionality()["pvalue"])
    # Within a factor of two of the level, R's own verdict turns on its choice of time scale.
    clear = both[~both.r.between(0.025, 0.1)]
    assert len(clear) >= 2
    assert both.ours.notna().all()
    assert ((clear.ours < 0.05) == (clear.r < 0.05)).all(), both
