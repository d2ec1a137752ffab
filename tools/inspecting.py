"""`opkiln inspect`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

import opkiln
from opkiln.errors import Error
from opkiln.tools import options

if TYPE_CHECKING:
    from opkiln.dialects.graph import Model
    from opkiln.runtime.module_file import Manifest


@click.command("inspect")
@click.argument("model_or_module", type=options.PATH)
@options.shapes
@options.outputs
def inspect_command(model_or_module: Path, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Show what a graph or a module holds, and which kernel each layer gets. Compiles and runs nothing."""
    from opkiln.runtime import module_file

    if module_file.looks_like_module(model_or_module):
        _show_module(module_file.read(model_or_module)[1])
    else:
        from opkiln.dialects.graph import Model

        _show_model(Model(model_or_module), inputs, outputs)


def _show_module(manifest: "Manifest") -> None:
    from opkiln.runtime.module_file import FORMAT_VERSION

    options.show(
        f"Module format {FORMAT_VERSION}, checksum verified",
        f"Built by: {', '.join(f'{name} {version}' for name, version in manifest.versions.items())}",
        f"Target: {manifest.target}, {manifest.arch}",
        f"Needs: {manifest.machine} with {' '.join(manifest.cpu_features)}",
        *(f"Input: {spec.name} {spec}" for spec in manifest.inputs),
        *(f"Output: {spec.name} {spec}" for spec in manifest.outputs),
    )
    _show_layers(manifest)


def _show_model(model: "Model", inputs: Sequence[str], outputs: Sequence[str]) -> None:
    from opkiln.dialects.graph import is_supported
    from opkiln.signature import format_shape

    shapes = options.parse_shapes(inputs) or model.usual_shapes(1)
    options.show(f"GraphDef with {len(model.nodes)} nodes")
    for name in model.placeholders():
        try:
            shape, dtype = model.declared(model.port(name))
        except Error as error:
            options.show(f"Input: {name} ({error})")
            continue
        options.show(f"Input: {name} {dtype}{' of unknown shape' if shape is None else format_shape(shape)}")
    options.show(*(f"Likely output: {name}" for name in model.likely_outputs()), "")
    counts = Counter(node.op for node in model.nodes.values()).most_common()
    options.show(
        options.table(["Op", "Nodes", ""], [(op, n, "" if is_supported(op) else "unsupported") for op, n in counts])
    )
    try:
        manifest = opkiln.lower(opkiln.Graph(model, shapes, outputs)).plan()
    except Error as error:
        if inputs or outputs:
            raise
        options.show("", f"Cannot plan its layers: {error}")
    else:
        options.show("", f"Planned for {manifest.arch}, with " + ", ".join(f"{s.name} {s}" for s in manifest.inputs))
        _show_layers(manifest)


def _show_layers(manifest: "Manifest") -> None:
    layers = manifest.layers
    if layers:
        rows = [(layer.node, layer.kind, layer.kernel or "IREE", layer.shapes, layer.detail) for layer in layers]
        options.show("", options.table(["Node", "Kind", "Kernel", "Shapes", "Detail"], rows), "")
    for kind, count in Counter(layer.kind for layer in layers).items():
        generated = sum(layer.kind == kind and layer.kernel is not None for layer in layers)
        options.show(f"{generated} of {count} {kind}s on generated kernels")
