"""The terms of a formula. Each learns a basis and a penalty, and evaluates them on new data.

Each kind in `formula.term_kinds` names a module here, which has the function ``learn`` and the
saved form ``SAVED``.
"""
