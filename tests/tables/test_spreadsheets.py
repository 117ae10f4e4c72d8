"""Labels stay text in files for spreadsheets."""

import csv
import io

import numpy as np
import pandas as pd
import pytest

from drift_formula import drift, table

LEVELS = ["=1+1", "=>65", "+ve", "-ve", "@home", "{=A1}", "-5"]
ROWS = {"g": LEVELS * 4, "y": np.random.default_rng(0).normal(size=28)}


@pytest.fixture(scope="module")
def shown():
    return table(drift("y | g ~ normal", ROWS).fit(), names=["=A1"], labels={"g": "=g"})


def cells(text):
    return {cell for row in csv.reader(io.StringIO(text)) for cell in row}


@pytest.mark.parametrize("numeric", [False, True])
@pytest.mark.parametrize("change", [pd.DataFrame.copy, pd.DataFrame.reset_index, lambda f: f.T])
def test_a_table_s_csv_marks_labels_as_text(shown, numeric, change):
    frame = shown.to_frame(numeric)
    found = cells(change(frame).to_csv())
    assert {"'=1+1", "'=>65", "'+ve", "'-ve", "'@home", "-5", "'=A1", "'=g"} <= found
    assert not [cell for cell in found if cell.startswith(("=", "+", "@"))]
    assert set(LEVELS) <= set(frame.index.get_level_values("level"))


def test_a_table_s_workbook_has_no_formula(shown, monkeypatch):
    written = []
    monkeypatch.setattr(pd.DataFrame, "to_excel", lambda frame, path: written.append(frame))
    shown.to_frame().to_excel("table.xlsx")
    found = cells(written[0].to_csv())
    assert {" =1+1", " =>65", " {=A1}", " =A1", " =g", "+ve", "-5"} <= found


def test_a_summary_s_csv_marks_labels_as_text_and_leaves_numbers():
    rows = {"x": np.arange(60) % 7, "y": pd.Categorical(["=a", "=b", "=c"] * 20, ordered=True)}
    summary = drift("y | x ~ polr", rows).fit().summary()
    found = cells(summary.as_csv())
    assert [cell for cell in found if cell.startswith("'=a")]
    assert not [cell for cell in found if cell.startswith(("=", "'-"))]
