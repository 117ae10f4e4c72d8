"""The dot of ``nb(.)``, ``s(.)`` and ``deep(.)``, as far as it can be read without the data."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from drift_formula.exceptions import FormulaError
from drift_formula.formula.expressions import Placeholders, bracket_depths, quote
from drift_formula.formula.spec import TermSpec
from drift_formula.formula.term_kinds import KINDS

DOT = "."
_MARK = "_masked_dot"  # no column keeps such a name in masked text
_TAKERS = [name for name, kind in KINDS.items() if kind.curve or kind.view == "profile"]


def mark_dots(masked: str) -> str:
    """The text with a name in place of each dot that is an argument of a call."""
    depths = list(bracket_depths(masked))

    def marked(match: re.Match[str]) -> str:
        at = match.start() - 1
        opened = next(j for j in range(at, -1, -1) if j == 0 or depths[j - 1] < depths[at])
        call = re.search(r"(\w+)\s*$", masked[:opened])
        if call and call[1] not in _TAKERS:
            takers = ", ".join(f"{name}(.)" for name in _TAKERS)
            raise FormulaError(f"A dot stands for columns only on its own and in {takers}.")
        return _MARK if call else match[0]

    return re.sub(r"(?<=[(,])\s*\.\s*(?=[,)])", marked, masked)


@contextmanager
def dots_in_messages() -> Iterator[None]:
    """Refusals show the dots as they were typed."""
    try:
        yield
    except FormulaError as error:
        error.args = (str(error).replace(_MARK, DOT),)
        raise


def with_candidates(
    spec: TermSpec, masked: str, words: Placeholders, columns: Sequence[str]
) -> TermSpec:
    """A marked term, whose arguments become its own, `DOT`, and the columns that it may take.

    A part names a column by any use of it, so ``- x`` keeps x from its dots.
    """
    if _MARK not in spec.arguments:
        return spec
    named = set(re.findall(r"(?<![\w.])[A-Za-z_]\w*\b(?!\s*(?:\(|=(?!=)))", masked))
    free = (quote(name) for name in columns if words.hide_name(name) not in named)
    own = (argument for argument in spec.arguments if argument != _MARK)
    label = spec.label.replace(_MARK, DOT)
    return dataclasses.replace(spec, label=label, arguments=(*own, DOT, *free))
