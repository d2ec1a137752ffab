#!/usr/bin/env python
"""Show that a refactor changes nothing: compare what IREE's compiler is given here and at another commit.

The programs are drawn once, and each side lowers them in a process of its own. Those processes use only public names
and `iree.compile_bytecode`, so the two trees may be laid out differently. opkiln is imported inside the functions,
since each process must first choose its tree.
"""

import difflib
import hashlib
import itertools
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import click
import numpy as np
from iree.compiler import ir, passmanager

ROOT = Path(__file__).resolve().parent.parent
SHARED = Path(os.environ.get("OPKILN_TEST_DATA", ROOT.parent / "shared"))
SUBPACKAGES = ("dialects", "lowering", "runtime", "conformance", "tools")
DIFF_LINES = 60


@dataclass(frozen=True)
class Argument:
    """An operand that arrives at run time."""

    shape: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True)
class Call:
    """A conformance case, in terms that any commit understands."""

    name: str
    op: str
    keywords: dict[str, Any]

    def lower(self) -> Any:
        import opkiln

        def fed(value: Any, tensors: Iterator[Any]) -> Any:
            if isinstance(value, list):
                return [fed(member, tensors) for member in value]
            return next(tensors) if isinstance(value, Argument) else value

        def call(*tensors: Any) -> Any:
            supply = iter(tensors)
            return getattr(opkiln.raw_ops, self.op)(**{key: fed(x, supply) for key, x in self.keywords.items()})

        values = [x for value in self.keywords.values() for x in (value if isinstance(value, list) else [value])]
        return opkiln.lower(call, *(opkiln.TensorSpec(x.shape, x.dtype) for x in values if isinstance(x, Argument)))


@dataclass(frozen=True)
class Model:
    name: str
    path: Path
    inputs: dict[str, tuple[int, ...]]
    outputs: list[str]

    def lower(self) -> Any:
        import opkiln

        return opkiln.lower(opkiln.import_graph(self.path, self.inputs, self.outputs))


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def calls(patterns: Sequence[str], count: int) -> Iterator[Call]:
    from opkiln.conformance import cases
    from opkiln.dialects.tensorflow.ops import OPS

    for op in sorted(op for op in OPS if matches(op, patterns)):
        for case in cases.suite(op, count):
            if case.expected is not None and not case.is_open:
                keywords = case.fed(Argument(array.shape, array.dtype) for array in case.data.values())
                yield Call(str(case), op, keywords)


def models(patterns: Sequence[str]) -> Iterator[Model]:
    for path in sorted([*SHARED.glob("graphs/*/graph.pb"), *SHARED.glob("more_graphs/*/graph.pb")]):
        if matches(path.parent.name, patterns):
            with np.load(path.with_name("io.npz")) as arrays:
                inputs = {key.removeprefix("in/"): arrays[key].shape for key in arrays if key.startswith("in/")}
                outputs = [key.removeprefix("out/") for key in arrays if key.startswith("out/")]
            yield Model(path.parent.name, path, inputs, outputs)
    for path in sorted(SHARED.glob("models/resnet*.pb")):
        if matches(path.stem, patterns):
            yield Model(path.stem, path, {"input": (1, 224, 224, 3)}, ["logits"])


def normalized(bytecode: bytes) -> str:
    """The IR without what cannot change the code: locations, repeated or dead values, and the executables' names."""
    with ir.Context() as context:
        context.enable_multithreading(False)
        module = ir.Module.parse(bytecode)
        passmanager.PassManager.parse("builtin.module(cse)").run(module.operation)
        ops = [op.operation for op in module.body.operations]
        executables = {op.attributes["sym_name"].value: op for op in ops if op.name == "stream.executable"}
        rest = "".join(op.get_asm(large_elements_limit=0) for op in ops if op.name != "stream.executable")
        used = dict.fromkeys(re.findall(r"@(\w+)::", rest))
        for symbol in used:
            module.body.append(executables[symbol])
        text = str(module)
    if used:
        # An executable's name also starts the names of the functions inside it.
        names = {symbol: f"executable_{i}" for i, symbol in enumerate(used)}
        text = re.sub(rf"(?<=@)({'|'.join(used)})(?=\b|_)", lambda symbol: names[symbol[0]], text)
    return re.sub(r"(?<=dense<)[^>]{100,}", lambda data: hashlib.sha256(data[0].encode()).hexdigest()[:16], text)


class Listing(NamedTuple):
    """What became of a program on one side."""

    kind: str  # "ir", "refusal" or "crash"
    text: str


class Intercepted(Exception):
    pass


def intercept(bytecode: bytes, flags: Sequence[str], *_: Any, **__: Any) -> bytes:
    raise Intercepted("\n".join([*flags, normalized(bytecode)]))


def listing(program: Call | Model, target: str, arch: str | None) -> Listing:
    import opkiln

    try:
        with mock.patch("opkiln.lowering.iree.compile_bytecode", intercept):
            program.lower().compile(target=target, arch=arch)
    except Intercepted as text:
        return Listing("ir", str(text))
    except opkiln.Error as error:
        return Listing("refusal", f"refused: {error}")
    except Exception:
        return Listing("crash", traceback.format_exc())
    return Listing("crash", "compile() did not call opkiln.lowering.iree.compile_bytecode")


def verdict(old: Listing, new: Listing) -> str:
    """A crash is never a match, or a fault in this script would pass for one."""
    if old.kind == new.kind == "refusal":
        return "refused by both"
    return "same" if old == new and old.kind == "ir" else "different"


def diff(old: Listing, new: Listing, base: str) -> str:
    if crashes := [side.text for side in (old, new) if side.kind == "crash"]:
        return crashes[-1]
    lines = list(difflib.unified_diff(old.text.splitlines(), new.text.splitlines(), base, "working tree", lineterm=""))
    more = [f"... and {len(lines) - DIFF_LINES} more lines"] * (len(lines) > DIFF_LINES)
    return "\n".join(lines[:DIFF_LINES] + more)


def checkout(base: str, folder: Path) -> Path:
    if Path(base, "api").is_dir():
        return Path(base)
    archive = folder / "commit.tar"
    if subprocess.run(["git", "archive", f"--output={archive}", base, "api", *SUBPACKAGES], cwd=ROOT).returncode:
        raise click.BadParameter(f"{base} is neither a commit nor a folder that holds opkiln", param_hint="BASE")
    shutil.unpack_archive(archive, folder / "commit")
    return folder / "commit"


def import_from(folder: str) -> None:
    sys.path.insert(0, folder)


def start_side(tree: Path, folder: Path) -> Executor:
    """A process in which `opkiln` is a copy of that tree, so that edits during a run do not reach it."""
    shutil.copytree(tree / "api", folder / "opkiln")
    for name in SUBPACKAGES:
        shutil.copytree(tree / name, folder / "opkiln" / name)
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), import_from, (str(folder),))


@click.command()
@click.argument("base", default="HEAD")
@click.option("--op", "ops", multiple=True, metavar="PATTERN", help="Only these ops, such as Conv2D or 'Resize*'.")
@click.option("--model", "names", multiple=True, metavar="PATTERN", help="Only these models, such as 'resnet*'.")
@click.option("--cases", "count", default=2, show_default=True, help="Drawn cases of each op, beside its fixed ones.")
@click.option("--only", default="*", metavar="PATTERN", help="Only the cases with such a name, such as 'seed*'.")
@click.option("--target", "targets", multiple=True, type=click.Choice(["cpu", "vulkan", "cuda"]), help="Default: all.")
@click.option("--arch", "archs", multiple=True, help="A processor, or sm_NN for cuda. Default: this machine's.")
@click.option("--diffs", default=3, show_default=True, help="How many of the differences to show.")
def main(
    base: str,
    ops: Sequence[str],
    names: Sequence[str],
    count: int,
    only: str,
    targets: Sequence[str],
    archs: Sequence[str],
    diffs: int,
) -> None:
    """Compare the IR that the working tree hands to IREE's compiler with that of BASE, a commit or a folder.

    It covers every op's conformance cases and every model in $OPKILN_TEST_DATA or ../shared, unless --op or --model
    picks some. The exit status is 1 if any differ.
    """
    if not ops and not names:
        ops = names = ["*"]
    backends = [
        (target, arch)
        for target in targets or ("cpu", "vulkan", "cuda")
        for arch in [arch for arch in archs if target == ("cuda" if arch.startswith("sm_") else "cpu")] or [None]
    ]
    chosen = (call for call in calls(ops, count) if fnmatchcase(call.name, f"*/{only}"))
    tally = {backend: Counter[str]() for backend in backends}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="opkiln-")))
        trees = {"old": checkout(base, folder), "new": ROOT}
        sides = [stack.enter_context(start_side(tree, folder / name)) for name, tree in trees.items()]
        for program in itertools.chain(chosen, models(names)):
            for backend in backends:
                old, new = (job.result() for job in [side.submit(listing, program, *backend) for side in sides])
                tally[backend][found := verdict(old, new)] += 1
                if found == "different":
                    click.echo(f"{program.name} differs on {_label(backend)}")
                    if (diffs := diffs - 1) >= 0:
                        click.echo(diff(old, new, base) + "\n")
    for backend, counts in tally.items():
        click.echo(f"{_label(backend)}: {', '.join(f'{n} {word}' for word, n in counts.items()) or 'nothing'}")
    if any(counts["different"] for counts in tally.values()):
        sys.exit(1)
    if not all(counts["same"] for counts in tally.values()):
        raise click.UsageError("no IR was compared: check --op, --model, --only and --arch")


def _label(backend: tuple[str, str | None]) -> str:
    return " ".join(filter(None, backend))


if __name__ == "__main__":
    main()
