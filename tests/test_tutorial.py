"""The tutorial notebook, with the package installed as a reader would install it."""

import json
import os
import sys
import zipfile

import pytest

import circuitaudit
from commands import ROOT, call


def as_script(notebook):
    """Its code cells. A line that starts with ! is a shell command."""
    cells = json.loads(notebook.read_text())["cells"]
    lines = [line for cell in cells if cell["cell_type"] == "code" for line in cell["source"]]
    return "import subprocess\n" + "\n".join(
        f"subprocess.run({line[1:]!r}, shell=True, check=True)" if line[0] == "!" else line.rstrip()
        for line in lines
    )


@pytest.mark.system
def test_the_tutorial_runs_from_a_wheel_and_from_a_git_url(tmp_path):
    """In one folder, so that the second finds the first's measurements in the cache."""
    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    work = tmp_path / "work"
    work.mkdir()
    for name, source in {"wheel": wheel, "git": f"git+{ROOT.as_uri()}"}.items():
        target = tmp_path / name
        flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", target]
        call(sys.executable, "-m", "pip", "install", *flags, source)
        script = as_script(ROOT / "docs/tutorial.ipynb")
        script += f"\nassert str(circuitaudit.SNAKEFILE).startswith({str(target)!r})"
        environment = {"PYTHONPATH": str(target), "PATH": f"{target / 'bin'}:{os.environ['PATH']}"}
        call(sys.executable, "-c", script, cwd=work, env=environment, timeout=600)
        assert "results/report.html" in zipfile.ZipFile(work / "artifact.zip").namelist()
        (work / "artifact.zip").unlink()
        assert circuitaudit.load(work).table("claims")["prompts"].item() == 64
