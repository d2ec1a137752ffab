"""A Keras model's configuration, which is JSON: what it may ask for, and its inputs' shapes."""

import copy
import re
from collections.abc import Iterator
from typing import Any

from opkiln.errors import UnsupportedError

Config = dict[str, Any]

EXPORTING = "If you trust the file, load it in Keras with its code, call model.export(FOLDER), and pass that folder"
# These hold bytecode or a pickle, or load another file.
_CODE = ("__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")
# The parts of Keras that only describe and compute. Others download files or change settings.
_PARTS = "activations|dtype_policies|engine|initializers|layers|mixed_precision|models|ops|quantizers"
# Under `src`, Keras finds only layers. The public `keras.applications` would download weights.
_OTHER_LAYERS = r"keras\.src\.(applications\.\w+|legacy\.layers)"
_MODULES = re.compile(rf"builtins|{_OTHER_LAYERS}|(tf_)?keras((\.src)?\.({_PARTS})(\.[a-z]\w*)*)?")


def objects(value: Any) -> Iterator[Config]:
    """Everything with a class, outermost first."""
    if isinstance(value, dict) and "class_name" in value:
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from objects(item)


def without_training(config: Config) -> Config:
    """A trained model's results do not depend on these, and they are where custom code most often is."""
    config = copy.deepcopy(config)
    for item in objects(config):
        item.pop("compile_config", None)
        if isinstance(own := item.get("config"), dict):
            for key in [key for key in own if key.endswith(("_initializer", "_regularizer", "_constraint"))]:
                del own[key]
    return config


def refuse_code(config: Config) -> None:
    """Keras's safe mode does the same later. This check does not rest on it, and names the layer."""
    for item in objects(config):
        kind, own = item["class_name"], item.get("config")
        fields = own if isinstance(own, dict) else {}
        function = fields.get("function")
        is_named = isinstance(function, dict) and function.get("class_name") == "function"
        if kind in _CODE or (kind == "Lambda" and not is_named):
            culprit = f"layer {fields.get('name', kind)!r} ({kind})"
            raise UnsupportedError(f"{culprit} holds or loads Python code, which opkiln never runs. {EXPORTING}")
        name, module = own if kind == "function" else kind, item.get("module")
        if module and not (_MODULES.fullmatch(module) and "." not in str(name)):
            raise not_in_keras(f"{module}.{name}")


def not_in_keras(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name!r} is not a part of a model that Keras 3 has, and its code is not in the file. {EXPORTING}"
    )


def input_shapes(config: Config) -> dict[str, list[int | None]]:
    layers = [layer["config"] for layer in config["config"].get("layers", ()) if layer["class_name"] == "InputLayer"]
    return {layer["name"]: _listed(layer["batch_shape"]) for layer in layers}


def opened(config: Config) -> Config:
    """The same model for any batch, and for images or sequences of any size. It may not build."""
    config = copy.deepcopy(config)
    items = [item for item in objects(config) if isinstance(item.get("config"), dict)]
    channels_first = any(item["config"].get("data_format") == "channels_first" for item in items)
    for item in items:
        # These would fix the sizes again. Each layer is built when it is first called.
        item.pop("build_config", None)
        item["config"].pop("build_input_shape", None)
        if item["class_name"] == "InputLayer":
            # This is the old form, in which a Sequential is built from its input rather than from `build_config`.
            item.pop("module", None)
            shape = _listed(item["config"]["batch_shape"])
            channels = 1 if channels_first else max(1, len(shape) - 1)
            item["config"]["batch_shape"] = [size if axis == channels else None for axis, size in enumerate(shape)]
    return config


def _listed(shape: Any) -> list[int | None]:
    return list(shape["items"] if isinstance(shape, dict) else shape)
