"""Whole models with random weights, for the tests and the benchmarks. Needs the `models` extra.

`python benchmarks/models.py FOLDER [NAME]...` writes each at its usual size as a SavedModel.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

APPLICATIONS = {"MobileNetV2": 224, "EfficientNetB0": 224, "InceptionV3": 299, "DenseNet121": 224}
# The side of each model's usual image.
SIZES = APPLICATIONS | {"UNet": 256, "TrainingStep": 32}
TRAINING_BATCH = 64
CLASSES = 10


def images(name: str, batch: int, size: int, seed: int = 0) -> Any:
    """Noise in the range that the model expects, with a colour of its own for each image."""
    rng = np.random.default_rng(seed)
    pixels = rng.uniform(-0.7, 0.7, (batch, size, size, 3)) + rng.uniform(-0.3, 0.3, (batch, 1, 1, 3))
    return ((pixels + 1) * 127.5 if name == "EfficientNetB0" else pixels).astype(np.float32)


def _unet(x: Any) -> Any:
    def block(x: Any, width: int) -> Any:
        for _ in range(2):
            x = keras.layers.Conv2D(width, 3, padding="same")(x)
            x = keras.layers.ReLU()(keras.layers.BatchNormalization()(x))
        return x

    skips = []
    for width in (16, 32, 64, 128):
        skips.append(block(x, width))
        x = keras.layers.MaxPooling2D()(skips[-1])
    x = block(x, 256)
    # Each of the usual ways up.
    for skip, way in zip(reversed(skips), ("transposed", "bilinear", "nearest", "transposed"), strict=True):
        if way == "transposed":
            x = keras.layers.Conv2DTranspose(skip.shape[-1], 2, strides=2)(x)
        else:
            x = keras.layers.UpSampling2D(interpolation=way)(x)
        x = block(keras.layers.Concatenate()([x, skip]), skip.shape[-1])
    return keras.layers.Conv2D(2, 1)(x)


def network(name: str, size: int) -> Any:
    """A Keras model from `images` to logits.

    With Keras's initial batch-norm statistics the signal fades to nothing, and any compiler would pass. So the
    statistics are those of real activations, and no scale, offset or bias keeps its initial value.
    """
    keras.utils.set_random_seed(0)
    x, rng = keras.Input((size, size, 3), name="images"), np.random.default_rng(0)
    if name in APPLICATIONS:
        model = getattr(keras.applications, name)(weights=None, input_tensor=x, classifier_activation=None)
    else:
        model = keras.Model(x, _unet(x))
    for weight in model.weights:
        if bounds := {"gamma": (0.5, 1), "beta": (0, 1), "bias": (-0.2, 0.2)}.get(weight.name):
            weight.assign(rng.uniform(*bounds, weight.shape))
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images(name, 4, size, seed=1), training=True)
    return model


def training_step(size: int, batch: int) -> tuple[Callable[..., Any], dict[str, Any]]:
    """One step of gradient descent on a small network, and arguments for it.

    It takes `images`, `labels` and the weights, and gives `loss` and each weight's `new_` value.
    """
    rng = np.random.default_rng(0)
    shapes = {"filter1": (3, 3, 3, 32), "bias1": (32,), "filter2": (3, 3, 32, 64), "scale2": (64,), "offset2": (64,)}
    shapes |= {"dense": ((size // 4) ** 2 * 64, CLASSES), "bias3": (CLASSES,)}
    weights = {k: np.float32(rng.standard_normal(s) / np.sqrt(np.prod(s[:-1]))) for k, s in shapes.items()}

    def step(images: Any, labels: Any, **w: Any) -> dict[str, Any]:
        with tf.GradientTape() as tape:
            tape.watch(w)
            x = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(images, w["filter1"], 1, "SAME"), w["bias1"]))
            x = tf.nn.conv2d(tf.nn.max_pool2d(x, 2, 2, "VALID"), w["filter2"], 1, "SAME")
            x = tf.compat.v1.nn.fused_batch_norm(x, w["scale2"], w["offset2"])[0]
            x = tf.reshape(tf.nn.avg_pool2d(tf.nn.relu(x), 2, 2, "VALID"), [batch, -1])
            logits = tf.nn.bias_add(x @ w["dense"], w["bias3"])
            loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(labels, CLASSES), logits))
        return {"loss": loss} | {f"new_{k}": w[k] - 0.1 * g for k, g in tape.gradient(loss, w).items()}

    data = {"images": images("TrainingStep", batch, size), "labels": rng.integers(CLASSES, size=batch, dtype=np.int32)}
    return step, data | weights


def save_function(function: Callable[..., Any], arguments: dict[str, Any], folder: Path) -> None:
    specs = {name: tf.TensorSpec(array.shape, array.dtype, name) for name, array in arguments.items()}
    tf.saved_model.save(tf.Module(), str(folder), tf.function(function).get_concrete_function(**specs))


def export(name: str, folder: Path, size: int | None = None) -> dict[str, Any]:
    """Write a SavedModel, and give arguments for its default signature. A network's batch is open."""
    size = size or SIZES[name]
    if name == "TrainingStep":
        step, arguments = training_step(size, TRAINING_BATCH)
        save_function(step, arguments, folder)
        return arguments
    network(name, size).export(str(folder), verbose=False)
    return {"images": images(name, 1, size)}


if __name__ == "__main__":
    for chosen in sys.argv[2:] or SIZES:
        np.savez(Path(sys.argv[1], f"{chosen}.npz"), **export(chosen, Path(sys.argv[1], chosen)))
