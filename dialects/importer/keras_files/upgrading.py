"""A configuration that Keras 2 wrote, as Keras 3 takes it and with the meaning that it had."""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from opkiln.dialects.importer.keras_files.configs import Config

_MODELS = {"Model": "Functional", "Functional": "Functional", "Sequential": "Sequential"}
_OP_LAYERS = ("TensorFlowOpLayer", "TFOpLambda", "SlicingOpLambda")
_RENAMED = {"BatchNormalizationV1": "BatchNormalization", "BatchNormalizationV2": "BatchNormalization"}
# Without effect on a trained model's results.
_UNUSED = (
    "implementation",
    "input_length",
    "renorm_clipping",
    "renorm_momentum",
    "query_shape",
    "key_shape",
    "value_shape",
)
# Gone from some layers. Keras 3 refuses any other value there, as it should.
_DEFAULTS = {"groups": 1, "time_major": False, "ragged": False, "renorm": False, "softmax_robust_masking": False}
_CONSTANT = "_CONSTANT_VALUE"


def upgraded(config: Config) -> Config:
    layer: Config = _layer(_without_tuples(config))
    return layer


def safe_name(name: str) -> str:
    """Keras 3 refuses a slash in a layer's name."""
    return name.replace("/", ".")


def _without_tuples(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_tuples, value))
    if not isinstance(value, dict):
        return value
    if value.get("class_name") == "__tuple__":
        items = value.get("items", value.get("config"))
        return _without_tuples(items["value"] if isinstance(items, dict) else items)
    return {key: _without_tuples(item) for key, item in value.items()}


def _layer(old: Any) -> Any:
    """Any value in a layer's configuration. Wrappers and recurrent layers hold other layers there."""
    if isinstance(old, list):
        return list(map(_layer, old))
    if (
        not isinstance(old, dict)
        or not isinstance(old.get("config"), dict | list)
        or old["class_name"].startswith("__")
    ):
        return old
    kind: str = _RENAMED.get(old["class_name"]) or old["class_name"]
    if kind in ("Policy", "PolicyV1"):
        return old["config"]["name"]
    if kind in _MODELS:
        if _MODELS[kind] == "Sequential":
            return {"module": "keras", "class_name": "Sequential", "config": _sequential(old["config"])}
        return {
            "module": "keras.src.models.functional",
            "class_name": "Functional",
            "config": _functional(old["config"]),
        }
    layer = {"class_name": kind, "config": _arguments(kind, old["config"])}
    # Keras builds a Sequential as it reads it only if a layer has the old form, which names no module.
    return layer if kind == "InputLayer" else layer | {"module": "keras.layers"}


def _arguments(kind: str, old: Config) -> Config:
    new = {
        key: _layer(value) for key, value in old.items() if key not in _UNUSED and (key, value) not in _DEFAULTS.items()
    }
    if "name" in new:
        new["name"] = safe_name(new["name"])
    if (shape := new.pop("batch_input_shape", None)) and kind == "InputLayer":
        new["batch_shape"] = shape
    if kind == "BatchNormalization" and isinstance(new.get("axis"), list) and len(new["axis"]) == 1:
        new["axis"] = new["axis"][0]
    if kind in ("GRU", "GRUCell"):
        new.setdefault("reset_after", False)
    if kind == "LeakyReLU" and "alpha" in new:
        new["negative_slope"] = new.pop("alpha")
    if kind in ("ReLU", "LeakyReLU"):
        # Some releases wrote these numbers as arrays.
        new = {
            key: value["value"] if isinstance(value, dict) and "value" in value else value for key, value in new.items()
        }
    for key in ("activation", "recurrent_activation"):
        if new.get(key) == "hard_sigmoid":
            # Keras 3 has another slope under this name.
            new[key] = {"module": "builtins", "class_name": "function", "config": "keras2_hard_sigmoid"}
    return new


def _sequential(old: Config | list[Config]) -> Config:
    old = {"name": "sequential", "layers": old} if isinstance(old, list) else old
    layers = old["layers"]
    if layers and layers[0]["class_name"] != "InputLayer":
        first = layers[0]["config"]
        if shape := first.get("batch_input_shape") or old.get("build_input_shape"):
            dtype = _layer(first.get("dtype"))
            own = {"name": f"{first['name']}_input", "batch_input_shape": shape, "dtype": dtype}
            layers = [{"class_name": "InputLayer", "config": own}, *layers]
    return {"name": safe_name(old["name"]), "layers": _layer(layers)}


def _functional(old: Config) -> Config:
    kinds = {layer["name"]: layer["class_name"] for layer in old["layers"]}

    def each_tensor(value: Any, change: Callable[[str, int, int], Any]) -> Any:
        """A tensor is a layer's name, which of its calls, and which output of that."""
        if isinstance(value, dict):
            return {key: each_tensor(value[key], change) for key in sorted(value)}
        if not isinstance(value, list):
            return value
        if len(value) in (3, 4) and isinstance(value[0], str) and isinstance(value[1], int):
            return value[2] if value[0] == _CONSTANT else change(*value[:3]) if value[0] in kinds else value
        return [each_tensor(item, change) for item in value]

    calls = {layer["name"]: list(map(_call, layer["inbound_nodes"])) for layer in old["layers"]}
    # Keras 2 counts the calls of most inner models from 1, and Keras 3 from 0.
    counted = defaultdict(list)
    each_tensor([calls, old["output_layers"]], lambda name, call, _: counted[name].append(call))

    def place(name: str, call: int, output: int) -> list[Any]:
        return [safe_name(name), call - min(counted[name], default=0), output]

    def tensor(*old_place: Any) -> Config:
        return {
            "class_name": "__keras_tensor__",
            "config": {"shape": [], "dtype": "float32", "keras_history": place(*old_place)},
        }

    def result(name: str, call: int, output: int) -> list[Any]:
        # Only here does Keras 3 count those of an inner functional model from 1.
        return place(name, call + (_MODELS.get(kinds[name]) == "Functional"), output)

    def op_layer(layer: Config) -> Config:
        """It takes one list of tensors, and keeps the rest of its arguments to itself."""
        tensors: list[Config] = []

        def mark(*old_place: Any) -> Config:
            tensors.append(tensor(*old_place))
            return {"tensor": len(tensors) - 1}

        (call,) = calls[layer["name"]]
        recipe = json.dumps({"call": each_tensor(call, mark), **layer["config"]})
        own = {"name": safe_name(layer["name"]), "recipe": recipe}
        nodes = [{"args": [tensors], "kwargs": {}}]
        return {
            "module": None,
            "class_name": "OpLayer",
            "registered_name": "OpLayer",
            "config": own,
            "inbound_nodes": nodes,
        }

    layers = [
        {"name": safe_name(layer["name"])}
        | (
            op_layer(layer)
            if layer["class_name"] in _OP_LAYERS
            else _layer(layer) | {"inbound_nodes": each_tensor(calls[layer["name"]], tensor)}
        )
        for layer in old["layers"]
    ]
    ends = {key: each_tensor(old[key], result) for key in ("input_layers", "output_layers")}
    return {"name": safe_name(old["name"]), "layers": layers, **ends}


def _call(node: Any) -> Config:
    """Keras 2 lists the first argument's tensors, and repeats all other arguments after each of those."""
    first = node
    while not isinstance(first, list) or not isinstance(first[0], str):
        first = next(iter(first.values())) if isinstance(first, dict) else first[0]
    is_single = isinstance(node, list) and len(node) == 1 and node[0] is first
    return {"args": [first if is_single else node], "kwargs": first[3] if len(first) > 3 else {}}
