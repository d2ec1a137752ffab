"""From a function or a graph to StableHLO, and on to a module."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from opkiln.dialects.importer import reading
from opkiln.dialects.importer.graph import Graph, Inputs
from opkiln.dialects.stablehlo import program
from opkiln.dialects.stablehlo import quantized_types as typed_tracing
from opkiln.errors import InvalidTypeError
from opkiln.lowering import iree, pipeline, targets
from opkiln.lowering.dumps import PassDump
from opkiln.runtime import gpus, memory, processor
from opkiln.runtime.files import FilePath
from opkiln.runtime.module import Module
from opkiln.runtime.module_file import Layer, Manifest
from opkiln.signature import TensorSpec

_MACHINE_CODE = b"\x7fELF"


@dataclass(frozen=True)
class Lowered:
    """A program as portable StableHLO, which knows no target."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    bytecode: bytes = field(repr=False)
    # The same program with StableHLO's quantized types, if asked for. That is for other consumers: ours is faster.
    quantized_bytecode: bytes | None = field(default=None, repr=False)

    @property
    def stablehlo(self) -> str:
        return program.text(self.quantized_bytecode or self.bytecode)

    def plan(self, *, target: str = "cpu", arch: str | None = None) -> Manifest:
        """What the compiled module would say about itself, such as each layer's kernel, without compiling."""
        return self._prepare(find_target(target, arch), kernels=True)[1]

    def compile(
        self,
        *,
        target: str = "cpu",
        arch: str | None = None,
        threads: int | None = None,
        device: int | str | None = None,
        kernels: bool = True,
        dump_passes: FilePath | None = None,
    ) -> Module:
        """See `opkiln.compile`."""
        chosen = find_target(target, arch, device)
        dump = None if dump_passes is None else PassDump(Path(dump_passes))
        bytecode, manifest = self._prepare(chosen, kernels, dump)
        start = time.perf_counter()
        code = iree.compile_bytecode(bytecode, chosen.flags, chosen.patch)
        if chosen.features and _MACHINE_CODE not in code:
            # IREE detects the processor only as it loads machine code, so the module's own check of it would fail.
            code = iree.compile_bytecode(self._prepare(replace(chosen, features=()), kernels)[0], chosen.flags)
        if dump:
            dump.add("iree-compile", time.perf_counter() - start)
        return Module(memory.aligned_copy(np.frombuffer(code, np.uint8)), manifest, threads, device)

    def _prepare(self, target: targets.Target, kernels: bool, dump: PassDump | None = None) -> tuple[bytes, Manifest]:
        prepared = pipeline.prepare(self.bytecode, target, kernels, dump)
        return prepared.bytecode, Manifest(
            inputs=self.inputs,
            outputs=self.outputs,
            target=target.name,
            arch=target.arch,
            machine=target.machine,
            cpu_features=target.features,
            input_alignments=prepared.input_alignments,
            threaded=prepared.sharing.threaded,
            team=prepared.sharing.pool,
            workspace=prepared.workspace,
            versions=iree.versions(),
            executables=prepared.executables,
            layers=tuple(Layer(*placement) for placement in prepared.placements.values()),
            device_features=prepared.device_features,
        )

    def __str__(self) -> str:
        return self.stablehlo


def find_target(target: str, arch: str | None, device: int | str | None = None) -> targets.Target:
    if arch in (None, "host") and target in gpus.APIS:
        arch = gpus.arch_of(target, device)
    return targets.find(target, arch, processor.machine(), processor.features())


def runnable_archs() -> list[str]:
    return [target.arch for target in targets.runnable(processor.machine(), processor.features())]


def require_function(function: object) -> None:
    if not callable(function):
        raise InvalidTypeError(f"expected a function, or a graph from import_graph, got {function!r}")


def lower(function: Callable[..., Any], *specs: Any, quantized_types: bool = False) -> Lowered:
    """Trace a function on `TensorSpec`s or example arrays. A graph from `import_graph` needs none.

    `quantized_types` writes quantized ops with StableHLO's own quantized types, wherever their ranges are known.
    """
    require_function(function)
    inputs, names = [TensorSpec.of(spec) for spec in specs], tuple[str, ...]()
    if isinstance(function, Graph):
        inputs, names = function.specialised(inputs), function.output_names
    traced = program.trace(function, inputs, names)
    typed = typed_tracing.trace(function, inputs) if quantized_types else None
    return Lowered(
        tuple(inputs) if isinstance(function, Graph) else traced.inputs, traced.outputs, traced.bytecode, typed
    )


def compile(
    function: Callable[..., Any],
    *specs: Any,
    target: str = "cpu",
    arch: str | None = None,
    threads: int | None = None,
    device: int | str | None = None,
    kernels: bool = True,
    dump_passes: FilePath | None = None,
) -> Module:
    """Compile a function for `TensorSpec`s or example arrays, or compile a graph from `import_graph`.

    Args:
        target: The kind of device.
        arch: The processor, such as "x86-64-v3" or "aarch64", or "sm_90" for cuda. By default, this machine's.
        threads: How many threads the module runs on. By default, one for each core that the process may use.
        device: Which GPU, as `opkiln devices` lists them: 1 or "cuda:1". By default, the first.
        kernels: False leaves every op to IREE's own code generator, which is much slower.
        dump_passes: A folder for the IR after each pass, and for a summary with their times.
    """
    find_target(target, arch, device)
    return lower(function, *specs).compile(
        target=target, arch=arch, threads=threads, device=device, kernels=kernels, dump_passes=dump_passes
    )


def import_graph(
    path: str | os.PathLike[str],
    inputs: Inputs = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
) -> Graph:
    """Read a model: a frozen GraphDef, a SavedModel's folder, a MetaGraphDef, or StableHLO.

    Args:
        inputs: Tensor names, each with a shape, a `TensorSpec` or an example array. A bool or a float instead
            fixes that tensor's value. Inputs whose shape the file gives in full may be left out.
        outputs: Tensor names. By default, the signature's outputs, or else the nodes that no other node reads.
        signature: Which of a SavedModel's signatures to use. By default, "serving_default" or the only one.
    """
    return Graph(reading.read(path), inputs, outputs, signature)
