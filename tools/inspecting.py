"""`opkiln inspect`. It gathers a report, which is the JSON, and shows that."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import opkiln
from opkiln.errors import Error
from opkiln.tools import options

if TYPE_CHECKING:
    from opkiln.dialects.importer.model import Model
    from opkiln.dialects.importer.nodes import Port
    from opkiln.runtime.module_file import Manifest

Report = dict[str, Any]


@click.command("inspect")
@click.argument("model_or_module", type=options.PATH)
@options.shapes
@options.outputs
@options.signature
@options.as_json
def inspect_command(
    model_or_module: Path, inputs: Sequence[str], outputs: Sequence[str], signature: str | None, as_json: bool
) -> None:
    """Show what a model or a module holds, and which kernel each layer gets. Compiles and runs nothing.

    \b
    opkiln inspect model.pb
    opkiln inspect saved_model/ --signature serve --input images=8x224x224x3 --json
    """
    from opkiln.runtime import module_file

    if module_file.looks_like_module(model_or_module):
        report = _module_report(*module_file.read(model_or_module)[1:])
        show = _show_module
    else:
        from opkiln.dialects.importer import reading

        report = _model_report(reading.read(model_or_module), options.parse_shapes(inputs), outputs, signature)
        show = _show_model
    (options.show_json if as_json else show)(report)


def _plan(manifest: "Manifest") -> Report:
    return {
        "arch": manifest.arch,
        "inputs": [{"name": x.name, "dtype": x.dtype, "shape": x.shape} for x in manifest.inputs],
        "outputs": [{"name": x.name, "dtype": x.dtype, "shape": x.shape} for x in manifest.outputs],
        "layers": [dict(vars(layer)) for layer in manifest.layers],
        "kernels": Counter(name.rpartition("_")[0] for name, nodes in manifest.executables.items() for _ in nodes),
    }


def _module_report(manifest: "Manifest", version: int) -> Report:
    fields = ("versions", "target", "machine", "cpu_features", "device_features")
    return {"kind": "module", "format": version} | {name: getattr(manifest, name) for name in fields} | _plan(manifest)


def _model_report(model: "Model", inputs: dict[str, Any], outputs: Sequence[str], signature: str | None) -> Report:
    from opkiln.dialects.importer import survey
    from opkiln.dialects.importer.nodes import Port

    def tensors(ports: Mapping[str, Port] | Iterable[str]) -> list[Report]:
        named = ports if isinstance(ports, Mapping) else {name: Port.parse(name) for name in ports}
        return [_tensor(model, name, port) for name, port in named.items()]

    served = model.signature(signature, required=False)
    given = {model.find(name, served.inputs)[1]: wish for name, wish in inputs.items()}
    fed, fixed = {*served.inputs.values(), *given}, {port for port, x in given.items() if not isinstance(x, tuple)}
    graph = None
    try:
        graph = opkiln.Graph(model, inputs, outputs, signature)
        nodes = graph.nodes
        verdict: Report = {"unsupported": [], "plan": _plan(opkiln.lower(graph).plan()), "problem": None}
    except Error as error:
        nodes = graph.nodes if graph else survey.needed(model, inputs, outputs, signature)
        verdict = {"unsupported": survey.unsupported(nodes, fed, fixed, error), "plan": None, "problem": str(error)}
    counts = model.op_counts(nodes)
    return {
        "kind": model.kind,
        "nodes": counts.total(),
        "signatures": {
            k: {"inputs": tensors(s.inputs), "outputs": tensors(s.outputs)} for k, s in model.signatures.items()
        },
        "inputs": tensors(served.inputs or model.placeholders()),
        "optional_inputs": tensors(model.placeholders(["PlaceholderWithDefault"])),
        "outputs": tensors(served.outputs or model.likely_outputs()),
        "ops": dict(counts.most_common()),
        **verdict,
    }


def _tensor(model: "Model", name: str, port: "Port") -> Report:
    """A dtype or shape is None where the file does not say."""
    from opkiln.dialects.importer import graphdef

    code = model.data_type(port)
    try:
        dtype = str(graphdef.dtype(code)) if code else None
    except Error:
        dtype = graphdef.dtype_name(code)
    return {"name": name, "dtype": dtype, "shape": model.shape(port) if port.node in model.nodes else None}


def _describe(tensor: Report) -> str:
    from opkiln.signature import format_shape

    shape = " of unknown shape" if tensor["shape"] is None else format_shape(tensor["shape"])
    return f"{tensor['name']} {tensor['dtype'] or 'tensor'}{shape}"


def _lines(label: str, tensors: Iterable[Report]) -> list[str]:
    return [f"{label}: {_describe(tensor)}" for tensor in tensors]


def _show_module(report: Report) -> None:
    needs = " ".join(report["cpu_features"] + report["device_features"])
    options.show(
        f"Module format {report['format']}, checksum verified",
        f"Built by: {', '.join(f'{name} {version}' for name, version in report['versions'].items())}",
        f"Target: {report['target']}, {report['arch']}",
        f"Needs: {report['machine'] if report['target'] == 'cpu' else 'a device'}" + f" with {needs}" * bool(needs),
        *_lines("Input", report["inputs"]),
        *_lines("Output", report["outputs"]),
    )
    _show_layers(report)


def _show_model(report: Report) -> None:
    options.show(f"{report['kind']} with {report['nodes']} nodes")
    for name, signature in report["signatures"].items():
        lines = [*_lines("  Input", signature["inputs"]), *_lines("  Output", signature["outputs"])]
        options.show(f"Signature {name}", *lines)
    if not report["signatures"]:
        options.show(*_lines("Input", report["inputs"]), *_lines("Likely output", report["outputs"]))
    rows = [(op, count, "unsupported" * (op in report["unsupported"])) for op, count in report["ops"].items()]
    options.show(*_lines("Optional input", report["optional_inputs"]), "", options.table(["Op", "Nodes", ""], rows), "")
    if plan := report["plan"]:
        tensors = [", ".join(map(_describe, plan[side])) or "nothing" for side in ("inputs", "outputs")]
        options.show(f"Planned for {plan['arch']}, from {tensors[0]} to {tensors[1]}")
        _show_layers(plan)
    else:
        options.show(f"Cannot plan its layers: {report['problem']}")


def _show_layers(plan: Report) -> None:
    if layers := plan["layers"]:
        rows = [(x["node"], x["kind"], x["kernel"] or "IREE", x["shapes"], x["detail"]) for x in layers]
        options.show("", options.table(["Node", "Kind", "Kernel", "Shapes", "Detail"], rows), "")
    for kind, count in Counter(layer["kind"] for layer in layers).items():
        generated = sum(layer["kind"] == kind and layer["kernel"] is not None for layer in layers)
        options.show(f"{generated} of {count} {kind}s on generated kernels")
    if kernels := plan["kernels"]:
        options.show(f"Generated kernels in all: {', '.join(f'{n} {name}' for name, n in kernels.most_common())}")
