"""Users' text, made safe for LaTeX, and the room that it takes there."""

import math
import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise

# The article class's line in ems of \small and \footnotesize, at the least of 10, 11 and 12 points.
LINE = {"small": 35.5, "footnotesize": 38.8}
# The lines of \small that its page holds at 12 points, beside a table's title, header and rules.
PAGE = 34

_SYMBOLS = {
    **{mark: "\\" + mark for mark in "&%$#_{}"},
    # Braces keep these from being read as an option of the line break before them.
    **{mark: "{" + mark + "}" for mark in "[]*"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "-": "-{}",
    "\N{LESS-THAN OR EQUAL TO}": r"$\le$",
    "\N{GREATER-THAN OR EQUAL TO}": r"$\ge$",
    "\N{MINUS SIGN}": "$-$",
    "\N{INFINITY}": r"$\infty$",
}
_COMBINING = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_ACCENTS = dict(zip(_COMBINING, "`'^~=u.\"rHvc", strict=True))
# What pdflatex prints from UTF-8 with no package loaded.
_BUILT_IN = "ßæÆœŒøØłŁ°±²³µ§£€¥©®\u0131\u00d7\u2013\u2014\u2018\u2019\u201c\u201d"
_GREEK = {
    unicodedata.lookup(f"GREEK {case} LETTER {name.replace('mbda', 'mda')}"): f"$\\{spell(name)}$"
    for case, spell, names in (
        ("SMALL", str.lower, "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu"),
        ("SMALL", str.lower, "nu xi pi rho sigma tau upsilon phi chi psi omega"),
        ("CAPITAL", str.title, "gamma delta theta lambda xi pi sigma phi psi omega"),
    )
    for name in names.split()
}
# The widths of Computer Modern's characters in ems, rounded up. Any other takes one em.
_EMS = {
    character: width
    for width, characters in {
        0.28: "il.,:;!'[]|",
        0.34: " fj-",
        0.4: "rst()I",
        0.45: "cez",
        0.5: "0123456789ago/$*{}^~`\\?\N{EN DASH}",
        0.56: 'bdhknpquvxyJS_"',
        0.73: "wBCEFLPTZ",
        0.79: "ADGHKNOQRUVXY<>=+&@\N{MINUS SIGN}\N{MULTIPLICATION SIGN}",
        0.84: "m%#",
        1.03: "W",
    }.items()
    for character in characters
}
_BOLD = 1.16
# Where a long name may be broken: after punctuation, and between the words of camelCase.
_JOINTS = re.compile(r"(?<=[_:/(\[,=+-])|(?<=\.)(?=\D)|(?<=[a-z])(?=[A-Z])")


def latex(text: str, room: float = math.inf, bold: bool = False) -> str:
    """Text that pdflatex prints as it is. A character it has no glyph for becomes its code.

    A word that is wider than ``room`` ems may be broken across lines, without a hyphen.
    """
    words = (
        r"\allowbreak{}".join("".join(map(_character, piece)) for piece in pieces)
        for pieces in _words(text, room, bold)
    )
    return rf"\textbf{{{' '.join(words)}}}" if bold else " ".join(words)


def ems(text: str, bold: bool = False) -> float:
    """The width of the text on one line."""
    total = 0.0
    for character in unicodedata.normalize("NFC", text):
        if (printed := _character(character)).startswith("{[}U"):
            total += ems(re.sub("[{}]", "", printed))
        else:
            total += _EMS.get(unicodedata.normalize("NFD", character)[0], 1.0)
    return total * (_BOLD if bold else 1)


def line_count(text: str, room: float) -> int:
    """About how many lines the text takes in a column of this many ems."""
    lines, used = 1, 0.0
    for pieces in _words(text, room, False):
        for width in map(ems, pieces):
            lines, used = (lines + 1, width) if used + width > room else (lines, used + width)
        used += ems(" ")
    return lines


def paragraph(text: str, room: float, bold: bool = False, indent: int = 0) -> str:
    r"""The cell of a ``p`` column, ragged right. If it is the last, ``\\`` cannot end its row."""
    margin = rf"\leftskip={indent}em" * bool(indent)
    return rf"\raggedright{margin}\hangindent=0.5em {latex(text, room - indent - 0.5, bold)}"


def even_runs(sizes: Sequence[float], most: float) -> list[slice]:
    """The fewest runs of neighbours whose sizes add up to ``most``, as even in length as may be."""

    def runs(longest: int) -> list[slice]:
        starts, used = [0], 0.0
        for position, size in enumerate(sizes):
            if position and (used + size > most or position - starts[-1] == longest):
                starts, used = [*starts, position], 0.0
            used += size
        return [slice(*ends) for ends in pairwise([*starts, len(sizes)])]

    fewest = runs(len(sizes))
    return min(runs(math.ceil(len(sizes) / len(fewest))), fewest, key=len)


def _words(text: str, room: float, bold: bool) -> list[list[str]]:
    """Each word whole if it fits the room, else split at its joints, else letter by letter."""

    def pieces(word: str) -> list[str]:
        if ems(word, bold) <= room:
            return [word]
        parts = [part for part in _JOINTS.split(word) if part]
        return [bit for part in parts for bit in ([part] if ems(part, bold) <= room else part)]

    return [pieces(word) for word in unicodedata.normalize("NFC", text).split()]


def _character(character: str) -> str:
    if character in _SYMBOLS:
        return _SYMBOLS[character]
    if " " <= character <= "~" or character in _BUILT_IN:
        return character
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return _GREEK.get(character, f"{{[}}U+{ord(character):04X}{{]}}")
