"""Run the notebooks again and keep their outputs: all of them, or those named as arguments."""

import os
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))

# Small pictures, and no progress bars however slow the machine is.
KERNEL_OPTIONS = [
    "--InlineBackend.rc=figure.dpi=75",
    "--IPKernelApp.exec_lines=import drift_formula.progress as _p; _p.QUIET_SECONDS = 1e9",
]


def execute(path: Path) -> nbformat.NotebookNode:
    """The notebook with fresh outputs. Files that it writes are thrown away."""
    notebook = nbformat.read(path, as_version=4)
    # An inherited backend would replace the inline one, and no figure would be shown.
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    client = nbclient.NotebookClient(notebook, record_timing=False, extra_arguments=KERNEL_OPTIONS)
    with tempfile.TemporaryDirectory() as folder:
        return client.execute(cwd=folder, env=environment)


if __name__ == "__main__":
    for path in list(map(Path, sys.argv[1:])) or NOTEBOOKS:
        nbformat.write(execute(path), path)
        print(path.name)
