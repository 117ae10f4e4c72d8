"""What a column of text is meant to hold: numbers, dates or levels."""

import re
import unicodedata
from collections.abc import Sequence

FEW_VALUES = 20
TRUTH = {"false": 0.0, "true": 1.0}
ISO_DATE = re.compile(r"\d{4}-(0[1-9]|1[0-2])(-\d\d([ T]\d\d:\d\d.*)?)?")
_OTHER_DATE = re.compile(
    r"(\d{1,4}([./-])\d{1,2}\2\d{2,4}|\d{1,2}\.?[ -][A-Za-z]{3,9}[ -]\d{2,4}"
    r"|[A-Za-z]{3,9}\.? \d{1,2}, \d{4})([ T].*)?"
)
# Also with a decimal comma, thousands separators, a currency, a percent sign or "<".
_NUMBER = re.compile(
    r"[<>(']?\s*[-+\u2212]?[$€£¥]?\s*[-+]?[.,]?\d[\d.,'\u2019\s]*([eE][-+]?\d+)?[%$€£)-]?"
)
# "12 mg", "USD 1.50", "08:30", "3 days 01:00:00". A few of these are levels, such as doses.
_MEASURE = re.compile(
    r"[-+]?\d[\d.,]*(?:\s+[^\W\d_]|\s*[a-z°µ])[\w/°]{0,11}( [\d:.+]+)?"
    r"|[A-Z]{3}\s?-?\d[\d,]*[.,]\d+|\d{1,3}:\d\d(:[\d.]+)?( ?[AaPp][Mm])?"
)


def meaning(texts: Sequence[str]) -> str:
    """``number``, ``date`` or ``factor``. The first two may still prove unreadable.

    Text that looks like numbers is never taken for levels, since it would give a coefficient for
    each value and no error.
    """
    distinct = set(texts)

    def mostly(fits: set[str]) -> bool:
        # By distinct values too, for a column that is mostly one marker such as "n/a".
        by_value = len(fits) > max(len(distinct) / 2, FEW_VALUES)
        return by_value or sum(text in fits for text in texts) > len(texts) / 2

    def matching(pattern: re.Pattern[str]) -> set[str]:
        return {text for text in distinct if len(text) <= 60 and pattern.fullmatch(text)}

    if not texts:
        return "number"
    if all(map(_is_season, distinct)):
        return "factor"
    if mostly(matching(ISO_DATE) | matching(_OTHER_DATE)):
        return "date"
    numbers, measures = matching(_NUMBER), matching(_MEASURE)
    if len(measures) > FEW_VALUES:
        numbers |= measures
    bands = len(distinct) <= FEW_VALUES and all(text[0] in "<>" for text in numbers)
    return "number" if mostly(numbers) and not bands else "factor"


def appearance(level: str) -> str:
    """A level without what is easily overlooked: case, spacing, letter forms and a full stop."""
    letters = unicodedata.normalize("NFKC", level).casefold()
    return " ".join("".join(c if c.isprintable() else " " for c in letters).split()).rstrip(".")


def _is_season(text: str) -> bool:
    """Whether text such as 2010-11 names two years in a row, and so no month."""
    years = re.fullmatch(r"(\d{4})-(\d\d)", text)
    return years is not None and (int(years[1]) + 1) % 100 == int(years[2])
