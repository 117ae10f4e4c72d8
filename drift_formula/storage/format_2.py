"""A description of format 2 as one of format 3. It is the only module that knows format 2."""

import re
from typing import Any

Record = dict[str, Any]


def upgrade(description: Any) -> Any:
    """The description with what format 3 added. Anything but fitted results is left as it is."""
    if not isinstance(description, dict):
        return description
    if "causes" in description:
        causes = {cause: _fit(fit) for cause, fit in description["causes"].items()}
        return description | {"causes": causes}
    return _fit(description) if "summary" in description else description


def _fit(fit: Record) -> Record:
    """Early files have the number of clusters only in the name of their standard errors."""
    counts = re.findall(r"([\d,]+) clusters of ", fit["summary"]["errors"])
    fewest = min((int(count.replace(",", "")) for count in counts), default=None)
    return fit | {"summary": {"clusters": fewest, **fit["summary"]}}
