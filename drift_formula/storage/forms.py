"""Forms: declarations of how objects are described in a model file and rebuilt from it.

A form's keys are part of the file format, whereas its classes and attributes are not. To rename an
attribute, keep its key and add ``.at("new_name")``.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from scipy import sparse

# The values that were described before this one or that enclose it, by key.
Known = Mapping[str, Any]


class UnknownContentError(ValueError):
    """An undamaged file holds something for which this version has no form."""


class Form:
    """A value stored as it is: a number, text, array or frame, or tuples and dicts of them."""

    attribute: str | None = None

    def at(self, attribute: str) -> "Form":
        """Return this form for an attribute whose name differs from its key."""
        form = copy.copy(self)
        form.attribute = attribute
        return form

    def write(self, value: Any, known: Known) -> Any:
        """Return the description of a value."""
        return value

    def read(self, stored: Any, known: Known) -> Any:
        """Return the value that has this description."""
        return stored


class AsArray(Form):
    """A tensor, which is stored as an array."""

    def write(self, value: torch.Tensor, known: Known) -> Any:
        return value.numpy(force=True)

    def read(self, stored: Any, known: Known) -> torch.Tensor:
        return torch.from_numpy(stored)


class Derived(Form):
    """A value that is not stored, because a rule computes it from what is already known.

    Without a rule, it is the value that is known under the same key.
    """

    def __init__(self, rule: Callable[[Known], Any] | None = None) -> None:
        self.rule = rule


class AsParts(Form):
    """A sparse matrix, which is stored in compressed sparse row form."""

    def write(self, value: sparse.csr_array, known: Known) -> Any:
        return value.data, value.indices, value.indptr, tuple(map(int, value.shape))

    def read(self, stored: Any, known: Known) -> sparse.csr_array:
        found = sparse.csr_array(tuple(stored[:3]), shape=stored[3])
        found.check_format()
        return found


PLAIN, TENSOR, KNOWN = Form(), AsArray(), Derived()
UNSAVED = Form()  # for a field that no file holds, and that loading leaves at its default


class Each(Form):
    """A tuple or dict whose items have one form. An item of a dict knows its key as ``name``."""

    def __init__(self, form: Form, name: str = "") -> None:
        self.form, self.name = form, name

    def _each(self, convert: Callable[[Any, Known], Any], items: Any, known: Known) -> Any:
        if isinstance(items, Mapping):
            return {key: convert(item, {**known, self.name: key}) for key, item in items.items()}
        return tuple(None if item is None else convert(item, known) for item in items)

    def write(self, value: Any, known: Known) -> Any:
        return self._each(self.form.write, value, known)

    def read(self, stored: Any, known: Known) -> Any:
        return self._each(self.form.read, stored, known)


class Section(Form):
    """Some of the fields of the enclosing `Fields`, which the file groups under one key."""

    def __init__(self, **forms: Form) -> None:
        self.forms = forms


class Fields(Form):
    """An instance of ``cls``, with a key for each field. An absent key is the field's default."""

    def __init__(self, cls: type, /, **forms: Form) -> None:
        self.cls, self.forms = cls, forms

    def write(self, value: Any, known: Known) -> dict[str, Any]:
        defaults = {field.name: field.default for field in dataclasses.fields(value)}
        if type(value) is not self.cls or set(defaults) != set(_attributes(self.forms)):
            raise TypeError(f"The saved form of {type(value).__name__} does not match its fields.")
        return _write_fields(self.forms, value, defaults, dict(known))

    def read(self, stored: Any, known: Known) -> Any:
        return self.cls(**_read_fields(self.forms, stored, dict(known)))


def _attributes(forms: dict[str, Form]) -> Iterator[str]:
    for key, form in forms.items():
        yield from _attributes(form.forms) if isinstance(form, Section) else [form.attribute or key]


def _write_fields(
    forms: dict[str, Form], value: Any, defaults: dict[str, Any], known: dict[str, Any]
) -> dict[str, Any]:
    stored: dict[str, Any] = {}
    for key, form in forms.items():
        if isinstance(form, Section):
            stored[key] = _write_fields(form.forms, value, defaults, dict(known))
        elif form is not UNSAVED:
            item = getattr(value, attribute := form.attribute or key)
            if not (isinstance(form, Derived) or item is None is defaults[attribute]):
                stored[key] = None if item is None else form.write(item, known)
            known[key] = item
    return stored


def _read_fields(forms: dict[str, Form], stored: Any, known: dict[str, Any]) -> dict[str, Any]:
    require_keys(stored, [key for key, form in forms.items() if form is not UNSAVED])
    values = {}
    for key, form in forms.items():
        if isinstance(form, Section):
            values.update(_read_fields(form.forms, stored[key], dict(known)))
            continue
        if isinstance(form, Derived):
            known[key] = form.rule(known) if form.rule else known[key]
        elif key in stored:
            known[key] = None if stored[key] is None else form.read(stored[key], known)
        else:
            continue
        values[form.attribute or key] = known[key]
    return values


def require_keys(stored: Mapping[str, Any], keys: Iterable[str]) -> None:
    """Refuse a record that has any key but these."""
    for key in stored.keys() - set(keys):
        raise UnknownContentError(f"the entry {key!r:.80}")


class OneOf(Form):
    """An instance of one of several classes, whose name is stored under ``key``."""

    def __init__(self, key: str = "kind", /, **forms: Fields) -> None:
        self.key, self.forms = key, forms

    def write(self, value: Any, known: Known) -> dict[str, Any]:
        for name, form in self.forms.items():
            if type(value) is form.cls:
                return {self.key: name, **form.write(value, known)}
        raise TypeError(f"{type(value).__name__} has no saved form.")

    def read(self, stored: Any, known: Known) -> Any:
        rest = dict(stored)
        return look_up(self.forms, rest.pop(self.key, "")).read(rest, known)


def plain(*keys: str) -> dict[str, Form]:
    """Return forms for keys whose values are stored as they are."""
    return dict.fromkeys(keys, PLAIN)


def tensors(*keys: str) -> dict[str, Form]:
    """Return forms for keys whose values are tensors."""
    return dict.fromkeys(keys, TENSOR)


def look_up(table: Mapping[str, Any], name: str) -> Any:
    """Return the entry of a table that a file names, or refuse an unknown name."""
    if name not in table:
        raise UnknownContentError(f"{name!r:.80}")
    return table[name]
