"""The examples in the manual and in --help.

A page's `python` and `sh` blocks run in order, in one folder. Words after a fence's language change that:
`untested` for a block that cannot run here, and `needs=MODULE` for one that runs where that module is installed.
"""

import importlib.util
import json
import os
import re
import shlex
import sys
from pathlib import Path

import click
import numpy as np
import pytest
from helpers import ONES, ROOT, GraphWriter, normal, python, small_model
from markdown_it import MarkdownIt
from PIL import Image

from opkiln.tools.cli import main

PAGES = [str(path.relative_to(ROOT)) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]
RUNNER = """
    import json, subprocess, sys
    names = {"__name__": "__main__"}
    for language, place, text in json.loads(sys.argv[1]):
        if language == "python":
            exec(compile(text, place, "exec"), names)
        else:
            # Unlike Python's time limit, this one ends the shell's children too.
            subprocess.run(["timeout", "120", "sh", "-exc", text], check=True)
"""


def tokens(page):
    return MarkdownIt().parse((ROOT / page).read_text())


def blocks(page):
    """Each example's language, the words after it, its place and its text."""
    for token in tokens(page):
        language, *words = token.info.split() or [""]
        if token.type == "fence" and language in ("python", "py", "sh", "bash", "shell"):
            yield "python" if language.startswith("py") else "sh", words, f"{page}:{token.map[0] + 1}", token.content


def runnable(page):
    return [block for block in blocks(page) if "untested" not in block[1]]


def write_sample_files(folder):
    small_model()[0].save(folder / "model.pb")
    np.save(folder / "x.npy", normal(1, 6, 6, 2))
    blur = GraphWriter()
    blur.placeholder("image", [-1, 224, 224, 3])
    blur.constant("box", np.broadcast_to(np.eye(3, dtype=np.float32) / 9, (3, 3, 3, 3)))
    blur.node("blurred", "Conv2D", "image", "box", strides={"list": {"i": ONES}}, padding={"s": b"SAME"})
    blur.save(folder / "blur.pb")
    Image.radial_gradient("L").resize((320, 240)).convert("RGB").save(folder / "photo.jpg")


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)])
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), os.pathsep)
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "cache"))
    write_sample_files(tmp_path)
    chosen, absent = [], set()
    for language, words, place, text in runnable(page):
        assert "pip install" not in text, f"{place} would change the environment: mark it untested"
        needs = [word.removeprefix("needs=") for word in words if word.startswith("needs=")]
        missing = {name for name in needs if not importlib.util.find_spec(name)}
        absent |= missing
        chosen += [] if missing else [(language, place, text)]
    python(RUNNER, json.dumps(chosen))
    if absent:
        pytest.skip(f"the other examples ran, but some need {', '.join(sorted(absent))}")


def parse_commands(text):
    """Check each `opkiln` command's options without running it, and give their number."""
    lines = re.findall(r"^\s*(?:Example: )?opkiln ([a-z][^|>\n]*)", text.replace("\\\n", " "), re.MULTILINE)
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        if "--help" not in arguments:
            main.commands[name].make_context(name, arguments)
    return len(lines)


@pytest.mark.parametrize("page", PAGES)
def test_all_examples_parse_and_links_lead_somewhere(page):
    for language, _, place, text in blocks(page):
        compile(text, place, "exec") if language == "python" else parse_commands(text)
    inline = [child for token in tokens(page) for child in token.children or []]
    for link in filter(None, (child.attrGet("href") or child.attrGet("src") for child in inline)):
        name, _, anchor = link.partition("#")
        if "://" not in name:
            target = (ROOT / page).parent / name if name else ROOT / page
            assert target.exists(), link
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], link


@pytest.mark.parametrize("command", [main, *main.commands.values()], ids=lambda command: command.name)
def test_help_gives_examples(command):
    assert parse_commands(command.get_help(click.Context(command, info_name="Usage")))
