"""Wording for names that were not found."""

import difflib
from collections.abc import Iterable, Sequence


def suggest(name: str, known: Iterable[str], nearness: float = 0.6) -> str:
    """A sentence that offers the nearest known name, or nothing if none is near."""
    folded = {option.strip().casefold(): option for option in known}
    nearest = difflib.get_close_matches(name.strip().casefold()[:100], folded, 1, nearness)
    return f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""


def listing(items: Sequence[object], most: int = 8) -> str:
    """The first few items, and how many others there are."""
    shown = ", ".join(shorten(str(item)) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def quoted(names: Sequence[str], most: int = 8) -> str:
    """A listing of names or levels, each in quotes."""
    return listing([repr(name) for name in names], most)


def shorten(text: str, most: int = 80) -> str:
    """Text cut to a length that suits a message."""
    return text if len(text) <= most else text[: most - 3] + "..."
