"""Build a kit that checks and times opkiln on a GPU machine with no network and no compiler. See docs/gpu-kit.md."""

import argparse
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

# A kit is a flat folder, whose files import each other by name.
sys.path.insert(0, str(SOURCES := Path(__file__).with_name("gpu_kit")))

import contents
from contents import Entry, Problem

import opkiln
from opkiln.conformance.workers import Pool, Trouble
from opkiln.lowering.kernels.gpu import search
from opkiln.runtime import processor

MOST_BYTES = 45e6
_COMPILE_SECONDS = 1800
# What a run imports. The compiler's half of opkiln stays behind.
_CARRIED = ("__init__.py", "errors.py", "signature.py")


def copy_sources(kit: Path) -> None:
    from opkiln import conformance, runtime

    leave = shutil.ignore_patterns("__pycache__", "cases")
    shutil.copytree(SOURCES, kit, ignore=leave, dirs_exist_ok=True)
    shutil.rmtree(kit / "opkiln", ignore_errors=True)
    for package in (conformance, runtime):
        shutil.copytree(Path(package.__file__).parent, kit / package.__name__.replace(".", "/"), ignore=leave)
    for name in _CARRIED:
        shutil.copyfile(Path(opkiln.__file__).with_name(name), kit / "opkiln" / name)


def fetch_wheels(kit: Path, python: str) -> None:
    """The references need protobuf."""
    options = ["-q", "--no-deps", "--only-binary=:all:", f"--python-version={python}", f"--dest={kit}"]
    options += ["--platform=manylinux_2_28_x86_64", "--platform=manylinux2014_x86_64"]
    for name in ("iree_base_runtime", "protobuf"):
        if not any(kit.glob(f"{name}-{version(name)}-*.whl")):
            subprocess.run([sys.executable, "-m", "pip", "download", *options, f"{name}=={version(name)}"], check=True)


def export_bundle(kit: Path, targets: list[str], given: argparse.Namespace) -> bool:
    with TemporaryDirectory() as folder:
        options = [f"--export={folder}", f"--export-size={given.bundle_size}", *(f"--op={op}" for op in given.op)]
        options += [f"--target={target}" for target in targets] + [f"--arch={given.arch}"] * ("cuda" in targets)
        options += ["--cases=2", "--export-size=1"] * (given.size == "small")
        done = subprocess.run([sys.executable, "-m", "opkiln", "conformance", *options], check=False)
        # Cases that fail to compile are left out, and the rest are still worth a run.
        if Path(folder, "bundle.json").exists():
            shutil.make_archive(str(kit / contents.BUNDLE).removesuffix(".tar.gz"), "gztar", folder)
    return done.returncode == 0


def compile_ranks(kit: Path, problem: Problem, target: str, arch: str, ranks: int) -> None:
    """The modules of one problem, until its candidates run out."""
    job, seen = problem.job(), []
    lowered = opkiln.lower(lambda *xs: job.raw(opkiln.raw_ops, *xs), *job.inputs)
    for rank in range(ranks):
        with search.taking(rank):
            module = lowered.compile(target=target, arch=arch if target == "cuda" else None)
        if (code := module.code.tobytes()) in seen:
            return
        seen.append(code)
        Entry(problem, target, rank).save(kit, module)


def compile_modules(kit: Path, parts: list[str], given: argparse.Namespace) -> bool:
    problems = [Problem(name, dtype, given.size) for name, dtypes in contents.DTYPES.items() for dtype in dtypes]
    every = (Entry(problem, target, 0) for problem in problems for target in given.target or ["cuda"])
    chosen = [entry for entry in every if given.only.search(str(entry)) and any(map(entry.is_in, parts))]
    for old in contents.entries(kit):
        if str(old) in map(str, chosen):
            old.path(kit).unlink()

    def build(entry: Entry) -> bool:
        ranks = given.tilings if "tilings" in parts and entry.is_in("tilings") else 1
        try:
            pool.attempt(compile_ranks, kit, entry.problem, entry.target, given.arch, ranks)
        except Trouble as trouble:
            print(f"{entry}: {trouble.message}", file=sys.stderr)
            return False
        return True

    with Pool(given.jobs, _COMPILE_SECONDS) as pool:
        return all(list(pool.map(build, chosen)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kit", type=Path, help="a folder. In an earlier kit, only what is chosen is replaced")
    contents.add_selection(parser)
    parser.add_argument("--arch", default="sm_90", help="the CUDA GPU to compile for (default: %(default)s)")
    parser.add_argument("--target", action="append", choices=contents.TARGETS, help="to time (default: cuda)")
    parser.add_argument("--size", choices=("full", "small"), default="full", help="small is for a rehearsal")
    parser.add_argument("--tilings", type=int, default=4, help="candidates for each layer (default: %(default)s)")
    parser.add_argument("--bundle-size", type=int, default=20, metavar="MB", help="(default: %(default)s)")
    parser.add_argument("--python", default="3.12", help="the GPU machine's version (default: %(default)s)")
    parser.add_argument("--no-wheel", action="store_true", help="for a machine that has IREE's runtime and protobuf")
    parser.add_argument("--jobs", "-j", type=int, default=processor.usable_cores(), help="modules compiled at once")
    given = parser.parse_args()
    kit, parts = given.kit, given.part or list(contents.PARTS)
    if kit.exists() and any(kit.iterdir()) and not (kit / "parts.txt").exists():
        parser.error(f"{kit} is neither empty nor a kit")

    (kit / "modules").mkdir(parents=True, exist_ok=True)
    with (kit / "parts.txt").open("a") as built:
        print(*parts, file=built)
    copy_sources(kit)
    if not given.no_wheel:
        fetch_wheels(kit, given.python)
    is_whole = compile_modules(kit, parts, given)
    if targets := [target for part, target in contents.CONFORMANCE.items() if part in parts]:
        is_whole &= export_bundle(kit, targets, given)
    size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
    print(f"{kit} holds {size / 1e6:.1f} MB. On the GPU's machine, run: python {kit.name}/run.py")
    if size > MOST_BYTES:
        print(f"That is over {MOST_BYTES / 1e6:.0f} MB: lower --bundle-size or --tilings.", file=sys.stderr)
    return not is_whole or size > MOST_BYTES


if __name__ == "__main__":
    sys.exit(main())
