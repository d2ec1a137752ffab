"""Run a dataset, and then one large image in tiles, through compiled modules on a Dask cluster.

Needs the `dask` extra. The cluster is started here, and listens only on this machine. Any other serves as well:
a module is pickled to the workers, which need no compiler.
"""

import numpy as np
from distributed import Client, LocalCluster

import opkiln
from opkiln import raw_ops

rng = np.random.default_rng(0)
FILTERS = [rng.standard_normal(shape, np.float32) / 6 for shape in [(3, 3, 3, 16), (3, 3, 16, 3)]]
# Each 3x3 convolution looks one pixel further, so a tile needs that much of its neighbours.
HALO = len(FILTERS)
ROWS, COLUMNS = 3, 2


def model(images):
    """Gives images that are smaller by HALO on each side."""
    for weights in FILTERS:
        images = raw_ops.Conv2D(input=images, filter=weights, strides=[1, 1, 1, 1], padding="VALID")
        images = raw_ops.Relu(features=images)
    return images


def call(module, array):
    return module(array)


def run_on_workers(client, module, arrays):
    """The module travels to each worker once, and not with each task."""
    shipped = client.scatter(module, broadcast=True)
    return client.gather([client.submit(call, shipped, array) for array in client.scatter(arrays, hash=False)])


def run_dataset(client, images):
    # An open batch serves the short last one too. Dask runs the workers side by side, so each needs one thread.
    module = opkiln.compile(model, opkiln.TensorSpec((None, *images.shape[1:])), threads=1)
    batches = [images[start : start + 32] for start in range(0, len(images), 32)]
    return np.concatenate(run_on_workers(client, module, batches))


def run_in_tiles(client, image):
    """XlaSplitND's tiles do not overlap, so each is joined with the edges of those below it and to its right."""
    _, height, width, _ = image.shape
    # The same zeros are added by the split and cut off by the join, so the image may have any size.
    grid = {"paddings": [0, -height % ROWS, -width % COLUMNS, 0]}
    parts = raw_ops.XlaSplitND(input=image, N=ROWS * COLUMNS, num_splits=[1, ROWS, COLUMNS, 1], **grid)

    def part(row, column):
        return parts[row * COLUMNS + column] if row < ROWS and column < COLUMNS else np.zeros_like(parts[0])

    def with_halo(row, column):
        edge = 2 * HALO
        upper = [part(row, column), part(row, column + 1)[:, :, :edge]]
        lower = [part(row + 1, column)[:, :edge], part(row + 1, column + 1)[:, :edge, :edge]]
        return np.concatenate([np.concatenate(upper, 2), np.concatenate(lower, 2)], 1)

    tiles = [with_halo(row, column) for row, column in np.ndindex(ROWS, COLUMNS)]
    results = run_on_workers(client, opkiln.compile(model, tiles[0], threads=1), tiles)
    joined = raw_ops.XlaConcatND(inputs=results, num_concats=[1, ROWS, COLUMNS, 1], **grid)
    return joined[:, : -2 * HALO, : -2 * HALO]


def compare(name, result, whole):
    error = abs(result - whole).max()
    print(f"{name:9}{opkiln.TensorSpec.of(result)!s:28} largest difference from one piece: {error:.2g}")
    assert result.shape == whole.shape and error <= 1e-5 * abs(whole).max()


if __name__ == "__main__":
    dataset, large = rng.random((200, 32, 32, 3), np.float32), rng.random((1, 1000, 1501, 3), np.float32)
    # With no dashboard the scheduler still serves its health over HTTP, so that needs an address too.
    private = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", scheduler_kwargs=private) as cluster,
        Client(cluster) as client,
    ):
        compare("dataset", run_dataset(client, dataset), opkiln.jit(model)(dataset))
        compare("tiles", run_in_tiles(client, large), opkiln.jit(model)(large))
