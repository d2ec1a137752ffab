"""What a kit holds, and the options that choose among it. The build and the run share these."""

import argparse
import lzma
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import resnet
from layers import LAYERS, Job, layer

import opkiln

TARGETS = ("cuda", "vulkan")
CONFORMANCE = {f"conformance-{target}": target for target in TARGETS}
TIMED_PARTS = ("layers", "resnet", "tilings")
PARTS = (*TIMED_PARTS, *CONFORMANCE)
BUNDLE = "conformance.tar.gz"
RESNET = "resnet50"
DTYPES = {name: dtypes for name, (*_, dtypes) in LAYERS.items()} | {RESNET: resnet.DTYPES}


class Problem(NamedTuple):
    name: str
    dtype: str
    size: str

    def job(self) -> Job:
        is_small = self.size == "small"
        return resnet.resnet(self.dtype, is_small) if self.name == RESNET else layer(self.name, self.dtype, is_small)


class Entry(NamedTuple):
    """One module. The name of its file is all the index that a kit has."""

    problem: Problem
    target: str
    rank: int  # Of its tiling among the candidates. The compiler's own choice is 0.

    def __str__(self) -> str:
        return f"{self.problem.name} {self.problem.dtype} {self.target}"

    def path(self, kit: Path) -> Path:
        return kit / "modules" / f"{'-'.join([*self.problem, self.target, str(self.rank)])}.vmfb.xz"

    def is_in(self, part: str) -> bool:
        if self.problem.name == RESNET:
            return part == "resnet"
        return part == "tilings" or (part == "layers" and self.rank == 0)

    def save(self, kit: Path, module: opkiln.Module) -> None:
        with TemporaryDirectory() as folder:
            module.save(plain := Path(folder, "module"))
            self.path(kit).write_bytes(lzma.compress(plain.read_bytes(), preset=2))

    def load(self, kit: Path) -> opkiln.Module:
        with TemporaryDirectory() as folder:
            (plain := Path(folder, "module")).write_bytes(lzma.decompress(self.path(kit).read_bytes()))
            return opkiln.load(plain)


def entries(kit: Path) -> list[Entry]:
    names = (path.name.removesuffix(".vmfb.xz").split("-") for path in kit.glob("modules/*.vmfb.xz"))
    return sorted(Entry(Problem(*problem), target, int(rank)) for *problem, target, rank in names)


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--part", action="append", choices=PARTS, help="may be repeated (default: all)")
    only = "a regular expression for the modules to time, which are named like 'conv1x1 float16 cuda'"
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help=only)
    parser.add_argument("--op", action="append", default=[], help="an op to check for conformance (default: all)")
