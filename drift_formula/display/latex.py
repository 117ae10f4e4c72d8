"""Users' text, made safe for LaTeX."""

import unicodedata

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


def latex(text: str) -> str:
    """Text that pdflatex prints as it is. A character it has no glyph for becomes its code."""
    return "".join(map(_character, unicodedata.normalize("NFC", " ".join(text.split()))))


def _character(character: str) -> str:
    if character in _SYMBOLS:
        return _SYMBOLS[character]
    if " " <= character <= "~" or character in _BUILT_IN:
        return character
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return _GREEK.get(character, f"{{[}}U+{ord(character):04X}{{]}}")
