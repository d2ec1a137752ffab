"""What users get from pip."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile

import numpy as np
import pytest
from helpers import ROOT, assert_close, normal, python, small_model
from PIL import Image

import opkiln
from opkiln.tools.cli import main

PACKAGES = ("api", "dialects", "lowering", "runtime", "conformance", "tools")
pytestmark = pytest.mark.xdist_group("packaging")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, folder / "source" / name, ignore=shutil.ignore_patterns("__pycache__", "*.proto"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, folder / "source"], check=True
    )
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_that_the_package_reads(wheel):
    files = [path for name in PACKAGES for path in (wheel.parent / "source" / name).rglob("*") if path.is_file()]
    expected = {f"opkiln/{path.relative_to(wheel.parent / 'source').as_posix().removeprefix('api/')}" for path in files}
    shipped = zipfile.ZipFile(wheel).namelist()
    assert {name for name in shipped if ".dist-info" not in name} == expected
    assert any(name.endswith("/LICENSE") for name in shipped)


def test_the_documented_install_without_the_compiler(wheel, tmp_path):
    (line,) = re.findall(r"^pip install (iree-base-runtime.*)$", (ROOT / "docs/modules.md").read_text(), re.MULTILINE)
    packages = shlex.split(line, comments=True)
    assert set(packages) <= set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "venv", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, *packages], check=True)
    subprocess.run([*pip, "--no-deps", wheel], check=True)

    def run(program, *arguments):
        return subprocess.run(
            [tmp_path / "venv/bin" / program, *arguments], cwd=tmp_path, capture_output=True, text=True
        )

    (graph, meaning), x = small_model(), normal(1, 6, 6, 2)
    opkiln.compile(opkiln.import_graph(graph.save(tmp_path / "m.pb"), {"x": x})).save(tmp_path / "m.vmfb")
    opkiln.compile(lambda x: x + 1, opkiln.TensorSpec((2, 2))).save(tmp_path / "brighter.vmfb")
    np.save(tmp_path / "x.npy", x)
    Image.new("L", (2, 2), 7).save(tmp_path / "in.png")
    export = ["conformance", "--op", "Relu", "--cases", "1", "--only", "seed*", "--export", str(tmp_path / "bundle")]
    main(export, standalone_mode=False)
    for command in [
        ["opkiln", "conformance", "--replay", "bundle"],
        ["opkiln", "devices"],
        ["opkiln", "run", "m.vmfb", "--input", "x=x.npy", "-o", "y.npy"],
        ["opkiln", "run", "brighter.vmfb", "--input", "in.png", "-o", "out.png"],
        ["opkiln", "inspect", "m.vmfb"],
        ["opkiln", "bench", "m.vmfb", "--seconds", "0"],
        ["python", "-c", "import numpy as np, opkiln; np.save('z.npy', opkiln.load('m.vmfb')(np.load('x.npy')))"],
    ]:
        done = run(*command)
        assert done.returncode == 0, done.stderr
    assert_close([np.load(tmp_path / "y.npy"), np.load(tmp_path / "z.npy")], [meaning(x)] * 2)
    assert Image.open(tmp_path / "out.png").getpixel((0, 0)) == 8

    for command in [["compile", "m.pb", "-o", "n.vmfb"], ["run", "m.pb"], ["check", "m.pb"], ["inspect", "m.pb"]]:
        assert re.fullmatch("Error: .*lacks iree-base-compiler.*without --no-deps\n", run("opkiln", *command).stderr)
    for statement in ["from opkiln import raw_ops", "import opkiln; opkiln.compile"]:
        assert "UnavailableError: this install only runs modules" in run("python", "-c", statement).stderr


def test_importing_and_asking_for_help_load_only_click():
    script = """
        import contextlib, io, json, sys
        before = set(sys.modules)

        def loaded():
            return sorted({name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)

        import opkiln
        imported = loaded()
        from opkiln.tools.cli import main
        with contextlib.redirect_stdout(io.StringIO()):
            for arguments in [[], *([name] for name in main.commands)]:
                main([*arguments, "--help"], standalone_mode=False)
        print(json.dumps([imported, loaded()]))
    """
    assert json.loads(python(script).stdout) == [["opkiln"], ["click", "opkiln"]]


def test_version(capsys):
    main(["--version"], standalone_mode=False)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capsys.readouterr().out == f"opkiln {version}\n"
