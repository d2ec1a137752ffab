"""Record what TensorFlow gives for a few small drawn cases of some ops, or compare many with the references.

Needs TensorFlow. oneDNN is off unless TF_ENABLE_ONEDNN_OPTS is 1, which the `_Fused...` ops need.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
import tensorflow as tf
from tensorflow.python.framework import op_def_library, op_def_registry

from opkiln import reference
from opkiln.conformance import tolerances
from opkiln.conformance.cases import GENERATORS
from opkiln.conformance.cases.draw import Arguments, Draw
from opkiln.dialects.stablehlo.program import flatten
from opkiln.dialects.tensorflow.ops import OPS
from opkiln.signature import BFLOAT16, Array, as_array

FOLDER = Path(__file__).resolve().parent.parent / "conformance/cases/recorded"
# An OpDef may allow a dtype or a layout that the CPU has no kernel for.
NO_KERNEL = (tf.errors.NotFoundError, tf.errors.UnimplementedError)
REFUSED = (tf.errors.InvalidArgumentError, ValueError, TypeError)
# How TensorFlow refuses the value of an index, which a compiler does not see.
BAD_INDEX = ("is not in [", "does not index into", "is out of range [", "is duplicated", "is not between")


def inputs_of(op: str, arguments: Arguments) -> dict[str, Any]:
    """Each input as an array, or a list of them."""
    return {
        name: [as_array(x) for x in arguments[name]] if parameter.is_list else _array(arguments[name])
        for name, parameter in OPS[op].parameters.items()
        if parameter.is_input
    }


def _array(value: Any) -> Array:
    return as_array(value, np.dtype(np.int32) if isinstance(value, list) and not np.size(value) else None)


def run_in_graph(op: str, arguments: Arguments) -> list[Array]:
    """For the ops that only Grappler makes, which have no eager function."""
    if not np.size(arguments.get("input", 1)):
        raise tf.errors.UnimplementedError(None, None, "oneDNN gives an empty batch the wrong shape")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        inputs, feeds = inputs_of(op, arguments), {}

        def fed(array: Array) -> Any:
            placeholder = tf.compat.v1.placeholder(array.dtype, array.shape)
            feeds[placeholder] = array
            return placeholder

        given = arguments | tf.nest.map_structure(fed, inputs)
        given |= {"host_args": [], "num_args": len(inputs["args"])} if op == "_FusedConv2D" else {}
        # None asks for an attribute's default. The lengths of lists are inferred.
        attrs = [attr for attr in op_def_registry.get(op).attr if not attr.name.startswith("num_")]
        defaults = {attr.name: None for attr in attrs if attr.HasField("default_value")}
        try:
            return list(
                map(np.asarray, session.run(flatten(op_def_library.apply_op(op, "node", **defaults | given)), feeds))
            )
        except (TypeError, tf.errors.OpError) as error:
            # Each kernel takes a few dtypes, layouts and lists of steps, and refuses the rest in its own way.
            raise tf.errors.UnimplementedError(None, None, str(error)) from None


def run_tensorflow(op: str, arguments: Arguments) -> list[Array]:
    """An integer array goes in as a quantized type, where the op takes only those."""
    if not hasattr(tf.raw_ops, op):
        return run_in_graph(op, arguments)
    definition, inputs = op_def_registry.get(op), inputs_of(op, arguments)
    allowed = {attr.name: attr.allowed_values.list.type for attr in definition.attr}

    def tensor(array: Array, argument: Any) -> Any:
        types = [tf.as_dtype(t) for t in allowed.get(argument.type_attr, [argument.type] * bool(argument.type))]
        types = types or [tf.quint8, tf.qint32] * op.startswith("Quantized")
        is_quantized = types and array.dtype.kind in "iu" and tf.as_dtype(array.dtype) not in types
        wanted = [t for t in types if is_quantized and t.name == f"q{array.dtype}"]
        return tf.bitcast(array, wanted[0]) if wanted else tf.constant(array)

    for (name, value), argument in zip(inputs.items(), definition.input_arg, strict=True):
        inputs[name] = [tensor(x, argument) for x in value] if isinstance(value, list) else tensor(value, argument)
    results = flatten(getattr(tf.raw_ops, op)(**arguments | inputs))
    return [np.asarray((tf.bitcast(x, x.dtype.name[1:]) if x.dtype.is_quantized else x).numpy()) for x in results]


def draws(op: str, count: int, large: bool = False) -> Iterator[Arguments]:
    for index in range(count):
        yield GENERATORS[op](Draw(np.random.default_rng([index, *op.encode()]), large=large and index % 4 == 3))


def spoiled(op: str, arguments: Arguments, rng: np.random.Generator) -> tuple[Arguments, str]:
    """With one argument changed a little, in a way that a compiler can see."""
    name = str(rng.choice([name for name, value in arguments.items() if not isinstance(value, str | bytes)]))

    def spoil(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value[None] if rng.random() < 0.4 or not value.ndim else np.concatenate([value, value], -1)
        if isinstance(value, list) and value:
            at = rng.integers(len(value))
            return value[1:] if rng.random() < 0.25 else [spoil(x) if i == at else x for i, x in enumerate(value)]
        return value + int(rng.choice([-9, -1, 1, 9])) if type(value) is int else value

    return arguments | {name: spoil(arguments[name])}, f"`{name}` does not fit the other arguments"


def _attribute(value: Any) -> Any:
    return {"hex": value.hex()} if isinstance(value, bytes) else str(value) if isinstance(value, np.dtype) else value


def record(op: str, count: int, refusals: int, most: int) -> None:
    entries, arrays = list[dict[str, Any]](), dict[str, Array]()

    def add(name: str, arguments: Arguments, outputs: list[Array], **fields: Any) -> bool:
        inputs = inputs_of(op, arguments)
        attrs = {key: _attribute(value) for key, value in arguments.items() if key not in inputs}
        stored = {f"{name}/out/{i}": x for i, x in enumerate(outputs)}
        for key, value in inputs.items():
            if isinstance(value, list):
                attrs["N"] = len(value)
                stored |= {f"{name}/in/{key}/{i}": x for i, x in enumerate(value)}
            else:
                stored[f"{name}/in/{key}"] = value
        # The format marks bfloat16 only through type attributes, so `--check` alone covers it.
        if any(x.dtype == BFLOAT16 or x.size > most for x in stored.values()):
            return False
        entries.append({"name": name, "inputs": list(inputs), "attrs": attrs, **fields})
        arrays.update(stored)
        return True

    def interest(case: tuple[Arguments, list[Array]]) -> int:
        """Many different values first, and above all those that are not finite."""
        arrays = flatten(list(inputs_of(op, case[0]).values()))
        values = np.concatenate([[0], *(x.ravel() for x in arrays)], dtype=complex)
        return len(np.unique(values)) + most * bool(not np.isfinite(values).all())

    cases, route = [], "eager" if hasattr(tf.raw_ops, op) else "graph"
    for arguments in draws(op, 40 * count):
        try:
            cases.append((arguments, run_tensorflow(op, arguments)))
        except NO_KERNEL + REFUSED:
            continue
    # The richest case, one that is empty, and then cases as they come.
    small = [case for case in cases if all(x.size <= most and x.dtype != BFLOAT16 for x in case[1])]
    empty = [case for case in small if any(not x.size for x in flatten(list(inputs_of(op, case[0]).values())))]
    chosen = {id(case): case for case in [*sorted(small, key=interest)[-1:], *empty[:1], *small]}
    for arguments, outputs in chosen.values():
        if len(entries) < count:
            add(f"case{len(entries):02}", arguments, outputs, n_outputs=len(outputs), route=route)
    valid, rng = len(entries), np.random.default_rng(list(op.encode()))
    for arguments, _ in small if refusals else []:
        changed, reason = spoiled(op, arguments, rng)
        try:
            run_tensorflow(op, changed)
        except REFUSED as refusal:
            if not any(words in str(refusal) for words in BAD_INDEX):
                add(f"error{len(entries) - valid:02}", changed, [], error=reason)
        if len(entries) == valid + refusals:
            break
    if not valid:
        raise click.ClickException(f"{op}: TensorFlow took no case with at most {most} elements in each tensor")
    np.savez_compressed(FOLDER / f"{op}.npz", cases=np.array(json.dumps(entries)), **arrays)


def check(op: str, count: int) -> bool:
    """Say where TensorFlow and the reference disagree."""
    complaints, lacking = list[str](), 0
    for index, arguments in enumerate(draws(op, count, large=True)):
        try:
            expected = run_tensorflow(op, arguments)
            error, detail = tolerances.compare(op, flatten(getattr(reference, op)(**arguments)), expected)
        except NO_KERNEL:
            lacking += 1
            continue
        except REFUSED as refusal:
            error, detail = 2, f"refused: {str(refusal)[:300]}"
        if error > 1:
            dtypes = " ".join(str(x.dtype) for x in flatten(list(inputs_of(op, arguments).values())))
            complaints.append(f"  draw {index} ({dtypes}): {detail}")
    click.echo("\n".join([f"{op}: {len(complaints)} of {count - lacking} differ", *complaints[:3]]))
    return not complaints


@click.command(help=__doc__)
@click.argument("ops", nargs=-1, required=True, type=click.Choice(sorted(GENERATORS)), metavar="OP...")
@click.option("--cases", default=4, show_default=True, help="Valid cases for each op.")
@click.option("--refusals", default=0, show_default=True, help="Cases that TensorFlow refuses, for each op.")
@click.option("--most", default=128, show_default=True, help="The most elements in a recorded tensor.")
@click.option("--check", "checking", is_flag=True, help="Record nothing, and compare with the references.")
def main(ops: tuple[str, ...], cases: int, refusals: int, most: int, checking: bool) -> None:
    if checking:
        raise SystemExit(sum(not check(op, cases) for op in ops) > 0)
    for op in ops:
        record(op, cases, refusals, most)


if __name__ == "__main__":
    main()
