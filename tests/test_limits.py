"""Past a limit comes a refusal, and not the work: all cases run in one process of capped memory."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from drift_formula import DataError, limits
from drift_formula.formula.parser import parse
from drift_formula.loair import network
from drift_formula.storage import archive

# Each formula with the data it is given, and the limit that its refusal must state.
CASES = {
    "length": ("y ~ " + "x + " * 10**5 + "x", "long", limits.MAX_FORMULA_LENGTH),
    "brackets": ("y ~ " + "(" * 5000 + "x" + ")" * 5000, "long", limits.MAX_NESTING),
    "long sum": ("y ~ I(" + "x+" * 9000 + "x)", "long", limits.MAX_DEPTH),
    "many signs": ("y ~ I(" + "-" * 19000 + "x)", "long", limits.MAX_DEPTH),
    "tower of powers": ("y ~ I(" + "x**" * 5000 + "x)", "long", limits.MAX_DEPTH),
    "wide dot": ("y ~ .", "wide", limits.MAX_TERMS),
    "squared dot": ("y ~ (.)**2", "wide", limits.MAX_TERMS),
    "crossing": ("y ~ " + "*".join(f"v{i}" for i in range(40)), "wide", limits.MAX_TERMS),
    "interaction": ("y ~ " + ":".join(f"v{i}" for i in range(40)), "wide", limits.MAX_INTERACTION),
    "power of a sum": ("y ~ (x + z)**999999", "long", limits.MAX_INTERACTION),
    **{
        terms: (f"y ~ {terms}", "long", limit)
        for limit, each in [
            (limits.MAX_COEFFICIENTS, ["id", "C(x)", "strata(id)", "nb(x, by=id)"]),
            (limits.MAX_COEFFICIENTS, ["a:b", "poly(x, 50):poly(z, 50):a", "te(x, z, k=500)"]),
            (limits.MAX_DEGREE, ["poly(x, 10**6)", "C(a, contr.poly)"]),
            (limits.MAX_BASIS, ["s(x, k=10**9)", "bs(x, df=10**9)", "nb(x, units=10**9)"]),
            (limits.MAX_UNITS, ["deep(x, units=10**9)"]),
            (limits.MAX_LAYERS, [f"deep(x, units={(8,) * 17})"]),
            (limits.MAX_DEEP_WEIGHTS, [f"deep(x, units={(2048,) * 4})"]),
            (limits.MAX_BASIS_WEIGHTS, ["nb(x, units=(500, 500))"]),
            (limits.MAX_LAGS, ["lags(x, 10**9)"]),
            (limits.MAX_COEFFICIENTS, ["lags(x, 2000) + lags(y, 2000) + lags(z, 2000)"]),
            ("too large", ["I(x * 9**9**9)", f"I(x + {'9' * 400})"]),
            ("needs numbers", ["I(x + 'a' * 10**10)", "deep(x, units=(8,) * 10**10)"]),
            ("must be a constant", ["I(x + (1 << 10**10))"]),
        ]
        for terms in each
    },
    "many bases": (
        "y ~ " + " + ".join(f"bs(x + {i}, df=500)" for i in range(500)),
        "long",
        limits.MAX_COEFFICIENTS,
    ),
    "ordinal levels": ("y | x ~ polr", "long", limits.MAX_COEFFICIENTS),
    "order": ("y | x ~ boxcox(order=10**6)", "long", limits.MAX_ORDER),
    "flow": ("y | x ~ drift(units=(500, 500))", "long", limits.MAX_BASIS_WEIGHTS),
    "values of one term": ("y ~ bs(x, df=500)", "tall", limits.MAX_CELLS),
    "values of lags": ("y ~ lags(x, 2000)", "tall", limits.MAX_CELLS),
}

SCRIPT = """
import json, resource, sys
import numpy as np, pandas as pd
from drift_formula import drift

rng, n = np.random.default_rng(0), 50_000
numbers = lambda rows, names: pd.DataFrame(rng.normal(size=(rows, len(names))), columns=names)
levels = lambda: rng.choice([f"level {i}" for i in range(200)], n)
ids = [f"case {i}" for i in range(n)]
frames = {
    "long": numbers(n, ["y", "x", "z"]).assign(id=ids, a=levels(), b=levels()),
    "wide": numbers(20, ["y", *(f"v{i}" for i in range(3000))]),
    "tall": numbers(1_100_000, ["y", "x"]),
}
# What the libraries reserve differs by machine, so the cap is 512 MB above it.
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**29, used + 2**29))
outcomes = {}
for name, (formula, data, _) in json.load(sys.stdin).items():
    try:
        drift(formula, frames[data])
        outcomes[name] = "accepted"
    except Exception as error:
        outcomes[name] = f"{type(error).__name__}: {error}"
print(json.dumps(outcomes))
"""


@pytest.fixture(scope="module")
def outcomes():
    if sys.platform != "linux":
        pytest.skip("The memory cap needs Linux.")
    command = [sys.executable, "-c", SCRIPT]
    run = subprocess.run(
        command, input=json.dumps(CASES), capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


@pytest.mark.parametrize("name", CASES, ids=lambda name: name[:40])
def test_too_much_is_refused_in_a_short_message_that_states_the_limit(outcomes, name):
    limit, outcome = CASES[name][2], outcomes[name]
    assert outcome.startswith(("FormulaError", "DataError"))
    assert (limit if isinstance(limit, str) else f"{limit:,}") in outcome
    assert len(outcome) < 400


def test_an_identifier_is_named_as_the_cause(outcomes):
    assert "comes from id" in outcomes["id"]


def test_the_limits_themselves_are_allowed():
    depth, columns = limits.MAX_NESTING, [f"v{i}" for i in range(limits.MAX_TERMS)]
    parse("y ~ " + "(" * depth + "x" + ")" * depth)
    parse(f"y ~ poly(x, {limits.MAX_DEGREE}) + s(z, k={limits.MAX_BASIS})")
    assert len(parse("y ~ .", columns=columns).location.linear) == limits.MAX_TERMS
    limits.check_coefficients(limits.MAX_COEFFICIENTS, "g")
    with pytest.raises(DataError):
        limits.check_coefficients(limits.MAX_COEFFICIENTS + 1, "g")


def test_the_manual_states_every_limit():
    page = (Path(__file__).parents[1] / "docs" / "limits.md").read_text(encoding="utf-8")
    values = [value for name, value in vars(limits).items() if name.startswith("MAX_")]
    stated = [f"{value:,}" for value in (*values, network.MAX_WEIGHTS)]
    stated.append(f"{archive.MAX_UNPACKED_BYTES // 2**30} GiB")
    assert [value for value in stated if f"| {value} |" not in page] == []
