"""Writes the Keras 2 files in this folder, and their results. Needs `pip install tf-keras`."""

from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers

FOLDER = Path(__file__).parent


def pictures():
    """What Keras 3 refuses or reads otherwise: old arguments, slashes, inner models and TensorFlow's functions."""
    inner = keras.Input((None, None, 4))
    block = keras.Model(inner, layers.SeparableConv2D(4, 3, padding="same", activation="hard_sigmoid")(inner))
    stack = keras.Sequential([layers.Conv2DTranspose(4, 2, 2, input_shape=(None, None, 4)), layers.LeakyReLU(0.1)])
    image, gain = keras.Input((8, 8, 3), name="image"), keras.Input((4,), name="gain")
    x = layers.BatchNormalization()(layers.Conv2D(4, 3, name="stem/conv", kernel_regularizer="l2")(image))
    x = stack(block(block(layers.ReLU(6.0)(layers.DepthwiseConv2D(1)(x)))) + x)
    x = tf.concat([1.0 - x[..., :2], tf.nn.relu(x[:, ::-1, :, 2:]) * 2], axis=-1) * gain[:, None, None]
    return keras.Model([image, gain], [layers.UpSampling2D(interpolation="bilinear")(x), block(x)])


def sequences():
    steps = keras.Input((3, 4), name="steps")
    lstm = layers.LSTM(2, recurrent_activation="hard_sigmoid", return_sequences=True, unroll=True)
    x = layers.Bidirectional(lstm)(steps)
    x = layers.LayerNormalization()(layers.MultiHeadAttention(2, 2)(x, layers.TimeDistributed(layers.Dense(4))(steps)))
    return keras.Model(steps, {"scores": layers.Dense(3, "softmax")(layers.Flatten()(x))})


def plain():
    stack = [layers.Conv2D(2, 3, input_shape=(6, 6, 1), name="conv"), layers.Flatten(), layers.Dropout(0.5)]
    return keras.Sequential([*stack, layers.Dense(3, "hard_sigmoid")])


def record(file, model):
    rng = np.random.default_rng(0)
    for weight in model.weights:
        values = rng.standard_normal(weight.shape) / 2
        weight.assign(abs(values) + 0.1 if "variance" in weight.name else values)
    model.save(FOLDER / file)
    inputs = [rng.standard_normal((2, *x.shape[1:]), np.float32) for x in model.inputs]
    results = model(inputs if len(inputs) > 1 else inputs[0])
    if not isinstance(results, dict):
        results = {f"output_{i}": y for i, y in enumerate(tf.nest.flatten(results))}
    arrays = {f"in/{name}": x for name, x in zip(model.input_names, inputs, strict=True)}
    np.savez(FOLDER / f"{file}.npz", **arrays, **{f"out/{name}": y for name, y in results.items()})


if __name__ == "__main__":
    for file, make in {
        "pictures.h5": pictures,
        "sequences.h5": sequences,
        "sequences.keras": sequences,
        "plain.h5": plain,
    }.items():
        record(file, make())
