import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, python, small_model

PACKAGES = ("api", "dialects", "lowering", "runtime", "conformance", "tools")


def test_the_wheel_holds_every_file_that_the_package_reads(tmp_path):
    source = tmp_path / "source"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "*.proto"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = [path.relative_to(source).as_posix() for path in source.glob("*/**/*") if path.is_file()]
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, source], check=True)
    shipped = {name for name in zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist() if ".dist-info" not in name}
    assert shipped == {f"opkiln/{name.removeprefix('api/')}" for name in files}


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    small_model()[0].save(tmp_path / "model.pb")
    python("\n".join(blocks))
