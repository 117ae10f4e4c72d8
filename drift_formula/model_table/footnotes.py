"""The notes under a table of models."""

from collections.abc import Iterable, Iterator, Sequence

from drift_formula.families.catalogue import family_of
from drift_formula.inference.adjustment import CONDITIONAL, has_conditional_effects
from drift_formula.inference.effects import varies_over
from drift_formula.model_table.columns import ModelColumn, Row
from drift_formula.tables.term_rows import NOT_ESTIMABLE, Block, Labels, cell, initials, variable

_ABBREVIATIONS = {
    "edf": "effective degrees of freedom",
    "SD": "standard deviation",
    NOT_ESTIMABLE: "not estimable",
}


def in_words(names: Sequence[str]) -> str:
    """Return the names as ``a, b and c``."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def by_model(names: Sequence[str], notes: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield each note once, after the names of its models unless it applies to all of them."""
    for text in dict.fromkeys(text for each in notes for text in each):
        about = [name for name, each in zip(names, notes, strict=True) if text in each]
        yield text if len(about) == len(names) else f"{in_words(about)}: {text}"


def abbreviations(rows: Sequence[Row], ratios: Sequence[str]) -> str:
    """Return the note that explains the abbreviations in these rows."""
    entries = [entry for row in rows for entry in row.entries if entry]
    used = {cell(entry, False, 0).estimate.partition(" ")[0] for entry in entries}
    meanings = {short: words for short, words in _ABBREVIATIONS.items() if short in used}
    meanings |= {"CI": "confidence interval"} | {initials(ratio): ratio for ratio in ratios}
    return (
        "; ".join(f"{short}, {meanings[short]}" for short in sorted(meanings, key=str.lower)) + "."
    )


def describe(column: ModelColumn, hidden: Sequence[Block], labels: Labels) -> Iterator[str]:
    """Yield sentences about a model that its rows do not show, such as the ``hidden`` terms."""
    encoder, response = column.encoder, column.encoder.formula.response

    def named(expressions: Iterable[str]) -> str:
        return in_words([labels.expression(variable(x), encoder.schema) for x in expressions])

    outcome = labels.expression(response.label, encoder.schema)
    if encoder.model.outcome == "binary" and encoder.response_levels[-1] != "True":
        outcome += f" = {labels.level(response.label, encoder.response_levels[-1])}"
    if encoder.by_cause:
        outcome = f"the hazard of each cause of {outcome}"
    elif column.cause is not None:
        outcome = f"the incidence of {labels.cause(encoder, column.cause)} in {outcome}"
    clauses = [f"{encoder.model.full_title} for {outcome}"]
    for spec in encoder.special:
        if spec.traits.stratifies:
            how = family_of(encoder.model).strata_verb
            clauses.append(f"{how} by {named(spec.arguments)}")
        elif spec.traits.enters == "flow":
            clauses.append(f"with a baseline that changes along {named(spec.arguments)}")
        elif spec.traits.reshapes:
            clauses.append(f"with a distribution that changes along {named(spec.arguments)}")
        elif spec.traits.enters == "offset":
            clauses.append(f"with the offset {named(spec.arguments)}")
    if encoder.weights:
        weights = labels.of(encoder.weights) or encoder.weights
        clauses.append(f"with the {encoder.weight_type} weights {weights}")
    adjusted = (labels.term(block, encoder.schema) for block in hidden if block.variables)
    if others := dict.fromkeys(adjusted):
        clauses.append(f"also adjusted for {in_words(list(others))}")
    yield ", ".join([*clauses, *column.remarks]) + "."
    if not column.ratio and column.scales:
        scale, measured = column.scales["location"], response.measured
        if scale in (f"effect on {measured}", f"effect on log {measured}"):
            scale = scale.removesuffix(measured) + labels.expression(measured, encoder.schema)
        yield f"Estimates: {scale}."
    for term in encoder.linear["location"]:
        if [mode for product in term.products for _, mode in product] == ["full"]:
            factor = named([term.products[0][0][0]])
            yield f"There is no intercept, so the rows of {factor} are not comparisons."
    if encoder.classes and any(b.entries[0].kind != "estimate" for b in column.blocks):
        yield "The p-value and edf of a whole term are for all classes jointly."
    if encoder.classes and any(spec.traits.random for spec in encoder.special):
        yield "Each class has its own random effects, and those of the reference are not shown."
    if has_conditional_effects(encoder):
        yield CONDITIONAL
    if varying := [x for spec in encoder.special if spec.traits.varies for x in spec.arguments]:
        yield (
            f"The effect of {named(varying)} may change: the estimate is its average over the "
            f"{varies_over(encoder)}, and the row of its change tests that it is constant."
        )
    if column.standard_errors:
        yield f"Standard errors: {column.standard_errors}."
