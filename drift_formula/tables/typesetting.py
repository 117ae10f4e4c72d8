"""What summaries and tables of models share in setting their text."""

import re
import unicodedata

RULE = "1px solid currentColor"


def one_line(value: object) -> str:
    return " ".join(str(value).split())


def text_width(text: str) -> int:
    """Columns taken in a terminal."""
    wide = sum(unicodedata.east_asian_width(mark) in "WF" for mark in text)
    return len(text) + wide - sum(unicodedata.combining(mark) > 0 for mark in text)


def cause_name(code: str) -> str:
    """``cause 2``, but ``relapse``."""
    return f"cause {code}" if code.lstrip("-").isdigit() else code


def with_minus(number: str) -> str:
    return re.sub(r"-(?=\d|inf)", "\N{MINUS SIGN}", number)


def initials(ratio: str) -> str:
    return "".join(word[0] for word in ratio.upper().split())
