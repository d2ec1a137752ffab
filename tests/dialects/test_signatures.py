"""Every op takes TensorFlow's keywords, in its order and with its defaults, and names its results as it does."""

import inspect

import pytest

from opkiln.dialects.tensorflow.declare import REQUIRED
from opkiln.dialects.tensorflow.ops import OPS

tf = pytest.importorskip("tensorflow", reason="needs the `models` extra")
registry = pytest.importorskip("tensorflow.python.framework.op_def_registry")


def differences(op):
    definition = registry.get(op.name)
    inputs = [parameter for parameter in op.parameters.values() if parameter.is_input]
    lists = [bool(argument.number_attr or argument.type_list_attr) for argument in definition.input_arg]
    if [parameter.is_list for parameter in inputs] != lists:
        yield "inputs"
    attributes = {attribute.name for attribute in definition.attr}
    yield from (p.name for p in op.parameters.values() if not p.is_input and p.graph_name not in attributes)
    if hasattr(op.returns, "_fields") and op.returns._fields != tuple(x.name for x in definition.output_arg):
        yield "results"
    theirs = dict(inspect.signature(getattr(tf.raw_ops, op.name)).parameters)
    del theirs["name"]
    if list(theirs) != list(op.parameters):
        yield f"keywords {list(theirs)}"
        return
    for name, parameter in op.parameters.items():
        defaults = (parameter.default, theirs[name].default)
        if len({default if default is REQUIRED else parameter.role(default) for default in defaults}) > 1:
            yield f"default of {name}"


def test_declarations_match_tensorflows():
    # TensorFlow has no function for the ops that only its graph optimiser makes.
    found = {name: list(differences(op)) for name, op in OPS.items() if hasattr(tf.raw_ops, name)}
    assert len(found) > 200 and not {name: faults for name, faults in found.items() if faults}
