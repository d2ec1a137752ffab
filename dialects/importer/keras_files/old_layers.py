"""What Keras 2 had and Keras 3 lacks: TensorFlow's ops and functions as layers, and its own hard sigmoid."""

import functools
import json
import re
from collections.abc import Collection
from typing import Any

import keras
import tensorflow as tf
from google.protobuf import json_format

from opkiln.dialects.importer.keras_files.configs import EXPORTING
from opkiln.errors import UnsupportedError

# Those that only compute. Others of TensorFlow's functions load libraries or write files.
_PLAIN = (
    "broadcast_to cast clip_by_value concat convert_to_tensor einsum expand_dims fill gather gather_nd identity norm "
    "one_hot ones ones_like pad range realdiv repeat reshape reverse roll shape size slice split squeeze stack "
    "stop_gradient strided_slice tensordot tile transpose truediv unstack where zeros zeros_like"
)
_FUNCTIONS = re.compile(
    rf"(compat\.v1\.)?((math|nn|linalg|image|signal|__operators__)\.[a-z]\w*|{'|'.join(_PLAIN.split())})"
)


def custom_objects(known_ops: Collection[str]) -> dict[str, Any]:
    """A layer may be any of `known_ops`."""

    class OpLayer(keras.layers.Layer):  # type: ignore[misc]
        def __init__(self, recipe: str, **options: Any) -> None:
            super().__init__(autocast=False, **options)
            self._recipe = recipe
            own = json.loads(recipe)
            name = own["node_def"]["op"] if "node_def" in own else own["function"]
            if not (name in known_ops if "node_def" in own else _FUNCTIONS.fullmatch(name)):
                raise UnsupportedError(f"layer {self.name!r} calls {name!r}, which opkiln does not take. {EXPORTING}")

        def call(self, tensors: list[Any]) -> Any:
            own = json.loads(self._recipe)
            call = _filled(own["call"], tensors)
            if "node_def" in own:
                return _op(own["node_def"], tf.nest.flatten(call["args"]), own["constants"])
            function = functools.reduce(getattr, own["function"].split("."), tf)
            return function(*call["args"], **call["kwargs"])

    def keras2_hard_sigmoid(x: Any) -> Any:
        return tf.clip_by_value(x * 0.2 + 0.5, 0.0, 1.0)

    return {"OpLayer": OpLayer, "keras2_hard_sigmoid": keras2_hard_sigmoid}


def _filled(value: Any, tensors: list[Any]) -> Any:
    if isinstance(value, list):
        return [_filled(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"tensor"}:
        return tensors[value["tensor"]]
    if value.get("class_name") == "__ellipsis__":
        return ...
    items = {key: _filled(item, tensors) for key, item in value.items()}
    return slice(items["start"], items["stop"], items["step"]) if items.keys() == {"start", "stop", "step"} else items


def _op(node_def: dict[str, Any], inputs: list[Any], constants: dict[str, Any]) -> Any:
    node = json_format.ParseDict(node_def, tf.compat.v1.NodeDef())
    for index in sorted(constants, key=int):
        inputs.insert(int(index), tf.constant(constants[index]))
    attrs = {name: value for name, value in node.attr.items() if not name.startswith("_")}
    outputs = tf.compat.v1.get_default_graph().create_op(node.op, inputs, attrs=attrs).outputs
    return outputs[0] if len(outputs) == 1 else outputs
