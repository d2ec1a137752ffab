"""What the CUDA kernels of the kit's layers do, counted under the emulator, with a roofline estimate for an H100.

Nothing here is timed. It exits with 1 if a layer misses one of the aims that docs/gpu-speed.md explains.
"""

import argparse
import json
import math
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).with_name("gpu_kit")))

import numpy as np
from layers import LAYERS, layer

import opkiln
from opkiln.runtime import ptx

_EMULATOR = Path(__file__).parents[1] / "scripts/emulate-cuda"
_SAMPLED_BLOCKS = 24
_LEAST_SECTOR_USE, _LEAST_FMAS_A_LOAD = 0.85, 8
# From NVIDIA's data sheet for the H100 SXM: bytes a second, and dense multiply-adds a second.
_BANDWIDTH = 3.35e12
# For each instruction: the multiply-adds of one warp's, and that peak.
_PRODUCTS = {
    r"fma\.rn\.f32": (32, 33.5e12),
    r"mma.*m16n8k16": (16 * 8 * 16, 494.5e12),
    r"mma.*m16n8k32": (16 * 8 * 32, 989.5e12),
}


def spilled_bytes(module: opkiln.Module, folder: Path) -> int:
    total = 0
    for text in ptx.texts(module):
        (folder / "kernel.ptx").write_text(text)
        command = ["ptxas", "-v", "-arch=sm_90", "kernel.ptx"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
        total += sum(map(int, re.findall(r"(\d+) bytes spill stores", report)))
    return total


def launches(module: opkiln.Module, inputs: tuple[np.ndarray, ...], folder: Path) -> list[dict]:
    module.save(folder / "module.vmfb")
    for i, x in enumerate(inputs):
        np.save(folder / f"{i}.npy", x)
    (counts := folder / "counts.jsonl").unlink(missing_ok=True)
    emulate = [sys.executable, _EMULATOR, f"--counts={counts}", f"--sample={_SAMPLED_BLOCKS}"]
    call = (
        f"import numpy, opkiln; opkiln.load('module.vmfb')(*(numpy.load(f'{{i}}.npy') for i in range({len(inputs)})))"
    )
    subprocess.run([*emulate, sys.executable, "-c", call], cwd=folder, check=True)
    return [json.loads(line) for line in counts.read_text().splitlines()]


def _count(instructions: dict[str, float], pattern: str) -> float:
    return sum(count for opcode, count in instructions.items() if re.match(pattern, opcode))


def measure(name: str, dtype: str, folder: Path) -> tuple[str, bool]:
    """A row of the table, and whether it meets the aims."""
    job = layer(name, dtype, is_small=False)
    module = opkiln.compile(lambda *xs: job.raw(opkiln.raw_ops, *xs), *job.inputs, target="cuda", arch="sm_90")
    totals, ratios = Counter[str](), []
    for launch in launches(module, job.inputs, folder):
        scale = launch["blocks"] / launch["blocks_run"]
        totals.update({key: scale * launch[key] for key in ("global_load_unique_bytes", "global_load_sectors")})
        totals.update({opcode: scale * count for opcode, count in launch["instructions"].items()})
        # A short sum is unrolled whole.
        unrolled = [launch] if launch["kernel"].startswith("gemm") else []
        for loop in [loop for loop in launch["loops"] if loop["innermost"]] or unrolled:
            totals["conflicts"] += loop["shared_load_conflicts"] + loop["shared_store_conflicts"]
            fmas, loads = _count(loop["instructions"], r"fma\.rn\.f32"), loop["shared_load_requests"]
            ratios += [fmas / loads] if fmas and loads else []
    spills, use = spilled_bytes(module, folder), totals["global_load_unique_bytes"] / 32 / totals["global_load_sectors"]
    specs = (*module.manifest.inputs, *module.manifest.outputs)
    memory = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs) / _BANDWIDTH
    arithmetic = sum(_count(totals, pattern) * each / peak for pattern, (each, peak) in _PRODUCTS.items())
    roofline = f"{1e6 * max(memory, arithmetic):.1f} ({'memory' if memory > arithmetic else 'arithmetic'})"
    cells = [
        f"{name} {dtype}",
        spills,
        f"{use:.0%}",
        totals["conflicts"],
        f"{min(ratios):.1f}" if ratios else "",
        roofline,
    ]
    is_met = not spills and not totals["conflicts"] and use >= _LEAST_SECTOR_USE
    return f"| {' | '.join(map(str, cells))} |", is_met and all(ratio >= _LEAST_FMAS_A_LOAD for ratio in ratios)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="float32|int8", help="a regular expression (default: %(default)s)")
    only, missed = parser.parse_args().only, []
    print("| Layer | Spilled bytes | Sectors used | Bank conflicts | FMAs a shared load | Roofline estimate, us |")
    print("|---" * 6 + "|")
    with TemporaryDirectory() as folder:
        for name, (*_, dtypes) in LAYERS.items():
            for dtype in (dtype for dtype in dtypes if re.search(only, f"{name} {dtype}")):
                row, is_met = measure(name, dtype, Path(folder))
                print(row, flush=True)
                missed += [] if is_met else [f"{name} {dtype}"]
    if missed:
        print(f"These miss an aim: {', '.join(missed)}")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
