"""The centres of a surface's units, or of a joint flow's, are not training rows."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scipy.spatial import distance

from drift_formula import drift
from drift_formula.storage import read
from drift_formula.terms.radial import FAR

made = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent / "make_fixtures.py")))


def test_a_surface_has_no_unit_at_a_row(tmp_path):
    def located(path):
        (term,) = read(path)["predictors"]["location"]["terms"][1:]
        spacings = [margin["spacing"] for margin in term["margins"]]
        centre, spread = ([each[key] for each in spacings] for key in ("centre", "spread"))
        rows = (made.training_rows(2, "radial")[["x", "z"]].to_numpy() - centre) / spread
        plane = (rows - term["origin"]) @ term["whitening"]
        radii = np.linalg.norm(plane, axis=1, keepdims=True) / FAR
        gaps = distance.cdist(plane * np.arcsinh(radii) / radii, term["centres"]).min(1)
        return (gaps < 1e-4).mean()

    made.fit_case(2, "radial").save(tmp_path / "file")
    assert located(made.FOLDERS[2] / "radial.drift") > 0.4
    assert located(tmp_path / "file") == 0


def test_a_joint_flow_of_several_features_has_centres_on_a_coarse_lattice(tmp_path):
    drift("y | flag + joint(x, z) ~ colr(order=3)", made.training_rows(2, "joint")).fit().save(
        tmp_path / "file"
    )
    (term,) = read(tmp_path / "file")["family"]["flow_terms"]
    assert (16 * term["centres"] % 1 == 0).all()
