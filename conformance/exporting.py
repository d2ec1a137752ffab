"""Writing a bundle, for a machine that has no compiler."""

import itertools
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import opkiln
from opkiln import runtime
from opkiln.conformance import bundle, matrix, runner, tolerances
from opkiln.conformance.cases import Case
from opkiln.conformance.cases.textures import PRODUCTS
from opkiln.conformance.judging import Verdict
from opkiln.conformance.outcomes import Backend, Outcome, Result
from opkiln.conformance.workers import Pool, Trouble
from opkiln.errors import FileError, accessing

# What replay.py imports, besides all of the runtime.
_CARRIED = {
    "": ("__init__", "errors", "signature"),
    "conformance": ("__init__", "bundle", "calling", "judging", "outcomes", "report", "workers"),
}
# From this size on a case has a module to itself, so that its time is its own.
_LAYER_BYTES = 32 << 10
# Ops with one of these in their names hold most of the ways to go wrong, and get this many shares of a bundle.
_LAYER_WORDS, _LAYER_SHARES = ("Conv", "Dot", "MatMul", "Pool", "Resize"), 6
# A little more than a module takes when compressed, and than each case adds to it, for other ops and for those.
_MODULE_BYTES, _CASE_BYTES, _LAYER_CASE_BYTES = 4000, 1500, 5000


def export(
    folder: Path,
    ops: Sequence[str],
    backends: Sequence[Backend],
    suite: matrix.Suite,
    pool: Pool,
    megabytes: float,
    progress: matrix.Progress = lambda fraction: None,
) -> list[Outcome]:
    """Compile as many cases as fit about that size. The index comes last, so an unfinished bundle is no bundle."""
    with accessing(folder):
        if folder.exists() and any(folder.iterdir()):
            raise FileError("is not empty; export to a new folder")
        for name in ("modules", "arrays"):
            (folder / name).mkdir(parents=True)
        _carry_replay(folder)
    backends = [replace(backend, runs=False, emulated=False) for backend in backends]
    shares = {op: _LAYER_SHARES if _is_layer(op) else 1 for op in ops}
    bytes_per_share = megabytes * 1e6 / sum(shares.values())

    def export_op(drawn: tuple[str, list[Case] | Trouble]) -> tuple[list[bundle.Entry], list[Outcome]]:
        op, found = drawn
        if isinstance(found, Trouble):
            return [], [Outcome.troubled(op, "cases", backend, found) for backend in backends]
        chosen, arrays = _fitting(found, shares[op] * bytes_per_share, len(backends)), f"arrays/{op}.npz"
        stored = {c.name: (runner.data_of([c]), c.expected or [], tolerances.of_case(c)) for c in chosen}
        bundle.write_arrays(folder / arrays, stored)
        outcomes = [
            outcome
            for backend in backends
            for group in _groups(chosen, backend)
            for outcome in runner.run(group, backend, pool.attempt, partial(_save, folder))
        ]
        by_name, entries = {case.name: case for case in chosen}, []
        saved = (outcome for outcome in outcomes if outcome.result is Result.COMPILED)
        for (module, backend), members in itertools.groupby(saved, lambda o: (o.detail, o.backend)):
            entries.append(_entry([by_name[member.case] for member in members], backend, module, arrays))
        progress(1 / len(ops))
        return entries, outcomes

    done = list(pool.map(export_op, matrix.suites(ops, suite, pool)))
    bundle.write_index(folder, [entry for entries, _ in done for entry in entries])
    return [outcome for _, outcomes in done for outcome in outcomes]


def _carry_replay(folder: Path) -> None:
    """Copies of our own files, so that the other machine needs no opkiln."""
    here = Path(__file__).parent
    homes = {"": Path(opkiln.__file__).parent, "conformance": here}
    files = {package: [homes[package] / f"{name}.py" for name in names] for package, names in _CARRIED.items()}
    carried = [path for path in Path(runtime.__file__).parent.iterdir() if path.suffix in (".py", ".vmfb")]
    for package, paths in (files | {"runtime": carried}).items():
        (folder / "opkiln" / package).mkdir()
        for path in paths:
            shutil.copyfile(path, folder / "opkiln" / package / path.name)
    shutil.copyfile(here / "replay.py", folder / "replay.py")


def _is_layer(op: str) -> bool:
    return any(word in op for word in _LAYER_WORDS)


def _fitting(cases: Sequence[Case], room: float, backends: int) -> list[Case]:
    """All the edge cases, and then each other kind of case in turn, for as long as there is room."""

    def code(case: Case) -> int:
        own_module = _MODULE_BYTES * (case.nbytes >= _LAYER_BYTES)
        return backends * (own_module + (_LAYER_CASE_BYTES if _is_layer(case.op) else _CASE_BYTES))

    kinds: dict[tuple[str, bool], list[Case]] = {}
    chosen = [case for case in cases if case.name.startswith("edge")]
    room -= backends * _MODULE_BYTES + sum(map(code, chosen))
    for case in cases:
        if case.expected is not None and case not in chosen:
            kinds.setdefault((case.name[:4], case.nbytes >= _LAYER_BYTES), []).append(case)
    for case in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*kinds.values()))):
        limits = sum(y.nbytes for y in case.expected or []) * (case.op in PRODUCTS)
        if (size := case.nbytes + limits + code(case)) <= room:
            chosen.append(case)
            room -= size
    return chosen


def _groups(cases: Sequence[Case], backend: Backend) -> list[list[Case]]:
    """The cases of each module. A GPU refuses a module whole, so dtypes that it may lack are kept apart."""
    groups: dict[object, list[Case]] = {}
    for case in cases:
        dtypes = case.unusual_dtypes if backend.target == "vulkan" else []
        key = case.name if case.nbytes >= _LAYER_BYTES else (bool(dtypes), any("64" in name for name in dtypes))
        groups.setdefault(key, []).append(case)
    return list(groups.values())


def _save(folder: Path, cases: Sequence[Case], backend: Backend) -> list[Outcome]:
    """The detail of each outcome is the path of the module."""
    path = f"modules/{'-'.join([cases[0].op, cases[0].name, *str(backend).split()])}.vmfb.gz"
    bundle.write_module(folder / path, runner.compile_cases(cases, backend))
    return [Outcome(case.op, case.name, backend, Result.COMPILED, Verdict(detail=path)) for case in cases]


def _entry(cases: Sequence[Case], backend: Backend, module: str, arrays: str) -> bundle.Entry:
    stored = [bundle.StoredCase(c.name, len(c.data), tuple(tolerances.of(c.op, c.expected or []))) for c in cases]
    ordinary = not any(case.unusual_dtypes for case in cases)
    return bundle.Entry(
        cases[0].op, backend.target, backend.arch, backend.kernels, module, arrays, ordinary, tuple(stored)
    )
