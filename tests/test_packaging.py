"""The wheel holds the whole package, and works away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.xdist_group("packaging")


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the wheel installed. It is built from a copy, as a build leaves files."""
    source, wheels, site = map(tmp_path_factory.mktemp, ("source", "wheels", "site"))
    shutil.copytree(ROOT / "drift_formula", source / "drift_formula")
    for name in ("setup.cfg", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    offline = "--no-deps", "--no-index", "--no-cache-dir"
    python("-m", "pip", "wheel", *offline, "--no-build-isolation", "--wheel-dir", wheels, source)
    python("-m", "pip", "install", *offline, "--no-compile", "--target", site, *wheels.iterdir())
    return site


def test_the_wheel_holds_every_module_and_is_marked_as_typed(site):
    def modules(folder):
        return {path.relative_to(folder) for path in folder.glob("drift_formula/**/*.py")}

    assert modules(site) == modules(ROOT)
    assert (site / "drift_formula" / "py.typed").exists()


def test_the_installed_wheel_runs_the_headline_formula_in_an_empty_folder(site, tmp_path):
    example = (ROOT / "examples" / "fire_calls.py").read_text(encoding="utf-8")
    script = f"{example}\nimport drift_formula\nprint(drift_formula.__file__)"
    done = python("-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert Path(done.stdout.splitlines()[-1]).is_relative_to(site)
    assert "simulated" in done.stdout and "nb2(lat, lon)" in done.stdout
    assert "Warning" not in done.stderr
    assert (tmp_path / "effects.png").read_bytes().startswith(b"\x89PNG")
