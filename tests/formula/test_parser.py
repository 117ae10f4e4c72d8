"""Formula text to a frozen formula, without data."""

import dataclasses

import pytest
from statsmodels.genmod import families

from drift_formula import FormulaError
from drift_formula.formula.models import MODELS
from drift_formula.formula.parser import parse
from drift_formula.formula.restrictions import model_for


@pytest.mark.parametrize("model", [*MODELS, "cox(flow='nn', units=(4, 4))", "colr(order=5)"])
def test_both_spellings_give_the_same_formula(model):
    first = parse(f"y | nb(x) + a*b | z ~ {model}")
    second = parse("y ~ nb(x) + a*b | z", family=model)
    assert dataclasses.replace(first, text=second.text) == second


def test_spacing_and_line_breaks_do_not_change_labels():
    formula = parse("""y ~ nb( x,period = 24 )
                         + C(g,contr.treatment("b"))""")
    assert formula.location.labels == ("nb(x, period=24)", "C(g, contr.treatment('b'))")


def test_bars_and_tildes_inside_brackets_or_quotes_do_not_split():
    formula = parse("`a|b` ~ I((x > 1) | ~(g == '~|'))")
    assert (formula.response.label, formula.part("scale").labels) == ("a|b", ())


@pytest.mark.parametrize(
    ("response", "arguments"),
    [
        ("Surv(t, e == 2)", ("t", "e == 2")),
        ("Surv(a, t, e)", ("a", "t", "e")),
        ("Surv(event=e, time=t)", ("t", "e")),
        ("Surv(t, e, entry=a)", ("a", "t", "e")),
        ("Interval(upper=b, lower=a)", ("a", "b")),
        ("{a + b}", ("a + b",)),
    ],
)
def test_a_response_has_its_arguments_in_one_order(response, arguments):
    assert parse(f"{response} ~ 1").response.arguments == arguments


@pytest.mark.parametrize(
    ("term", "options"),
    [
        ("nb(x, period=2 * 12, by=g, units=8)", {"period": (24,), "by": "g", "units": (8,)}),
        ("te(x, z, k=5, period=(None, day))", {"k": (5, 5), "period": (None, 24)}),
        ("deep(x, z, dropout=0.1, units=[8, 4])", {"dropout": 0.1, "units": (8, 4)}),
        ("deep(x, net=mine)", {"net": "mine"}),
        ("lags(log(x), day)", {"arguments": ("log(x)",), "lags": 24}),
    ],
)
def test_options_are_constants_typed_or_from_the_context(term, options):
    (spec,) = parse(f"y ~ {term}", context={"day": 24, "mine": abs}).location.special
    assert {name: getattr(spec, name) for name in options} == options


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "must be text"),
        ("y + x", "exactly one ~"),
        ("y ~ ", "empty"),
        ("y ~ x | z | w", "at most two parts"),
        ("y | g ~ x", r"models are drift.*y ~ x \+ strata\(g\)"),
        ("y | x ~ weibul", "Did you mean 'weibull'"),
        ("y | x ~ cox(base='normal')", "no option base="),
        ("y | x ~ drift(order=3)", 'belongs to flow="bernstein"'),
        ("y | x ~ drift(base='logistc')", "Did you mean 'logistic'"),
        ("a + b ~ x", "one response"),
        ("Surv(t) ~ x", "lacks an argument"),
        ("y ~ Surv(t, e)", "whole response"),
        ("y ~ dose mg", "backticks"),
        ("y ~ log(x", "do not pair up"),
        ("y ~ `x", "never closed"),
        ("y ~ x**2", r"I\(x\*\*2\)"),
        ("y ~ I(x^2)", r"with \*\*"),
        ("y ~ 2 * x", r"in I\(\.\.\.\)"),
        ("y ~ s(x):g", "by=g"),
        ("y ~ log(s(x))", "term of its own"),
        ("y ~ nb(x, z)", r"nb2\(x, z\)"),
        ("y ~ nb(x, perod=24)", "Did you mean 'period'"),
        ("y ~ nb(x, period=0)", "positive"),
        ("y ~ te(x, z, period=24)", "one value for each"),
        ("y ~ te(x, x)", "twice"),
        ("y ~ deep(x, net=mine)", "torch module"),
        ("y ~ stratum(g)", "Did you mean 'strata'"),
        ("y ~ factor(g)", r"Use C\(g\)"),
        ("y ~ ns(x, 3)", r"Use cr\(x, df=3"),
        ("y ~ rcs(x, 4)", r"Use cr\(x, df=3.*4 knots"),
        ("y ~ pspline(x)", r"Use s\(x\)"),
        ("cbind(k, n - k) ~ x", r"Binomial\(k, n\)"),
        ("y ~ x + cluster(id)", 'cov_type="cluster"'),
        ("y ~ x + frailty(id)", r"Use re\(g\)"),
        ("y ~ x + tt(x)", r"varying\(x\)"),
        ("y ~ s(x, by=a:b)", r"by=interaction\(a, b\)"),
        ("y ~ re(a * b)", r"re\(a/b\)"),
        ("y ~ strata(a + b)", r"strata\(a, b\)"),
        ("y ~ s(x, by=a / b)", r"by=interaction\(a, b\)"),
    ],
)
def test_a_wrong_formula_names_the_cause(text, message):
    with pytest.raises(FormulaError, match=message):
        parse(text)


def test_the_formula_and_family_must_agree():
    with pytest.raises(FormulaError, match="different models"):
        parse("y | x ~ cox", family="weibull")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y | 0 + x ~ cox", "intercept of cox cannot be removed"),
        ("Surv(t, e) | x ~ polr", "censored"),
        ("y | offset(log(n)) ~ count", r"poisson or negbin, or log\(n\) as an ordinary"),
    ],
)
def test_a_model_refuses_what_it_cannot_honour(text, message):
    formula = parse(text)
    with pytest.raises(FormulaError, match=message):
        model_for(formula, formula.model)


@pytest.mark.parametrize(
    ("family", "ours"),
    [
        (families.Binomial, "logit"),
        (families.Gaussian, "normal"),
        (families.NegativeBinomial, "negbin"),
    ],
)
def test_another_packages_family_is_answered_with_ours(family, ours):
    with pytest.raises(FormulaError, match=f"Use {ours}"):
        parse("y ~ x", family)


@pytest.mark.parametrize(
    ("terms", "labels"),
    [
        ("re(a/b)", ["re(a)", "re(a:b)"]),
        ("re(a) + re(a : b)", ["re(a)", "re(a:b)"]),
        ("re(a/b/`c d`) - re(a)", ["re(a:b)", "re(a:b:`c d`)"]),
        ("re(a / 10) + re(I(a / b))", ["re(a / 10)", "re(I(a / b))"]),
        ("strata(a) + x + strata(b, a)", ["strata(a, b)", "x"]),
        ("strata(a:b)", ["strata(a, b)"]),
        ("strata(a/b)", ["strata(a, b)"]),
    ],
)
def test_groups_are_combined_and_never_divided(terms, labels):
    assert list(parse(f"y ~ {terms}").location.labels) == labels
