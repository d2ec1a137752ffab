"""The values of variables.

A model's restore op is never run. It only shows which entry of the checkpoint goes into which variable, in
TensorFlow 1 and 2 alike. TensorFlow itself serves as the checkpoint's reader and nothing more.
"""

import importlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opkiln.dialects.importer.nodes import CONSTANTS, Nodes, Port, ancestors, origins
from opkiln.errors import FileError, UnavailableError, accessing, blame, require
from opkiln.signature import Array, as_array

FREEZING = "export the model as a SavedModel, or freeze it with tf.compat.v1.graph_util.convert_variables_to_constants"


class Checkpoint(NamedTuple):
    # The files are PREFIX.index and PREFIX.data-*.
    prefix: Path
    restore_op: str

    def values(self, nodes: Nodes, variables: Sequence[str]) -> dict[str, Array]:
        entries = dict(self._entries(nodes))
        for name in variables:
            require(name in entries, f"variable {name!r} is not among those that the model's checkpoint restores")
        index = Path(f"{self.prefix}.index")
        with accessing(index):
            if not index.is_file():
                raise FileError("is missing, and with it the model's weights")
        tf = _tensorflow()
        with accessing(index), tempfile.TemporaryDirectory() as folder:
            # Linked, since TensorFlow takes the brackets and stars of a path for a pattern.
            for file in self.prefix.parent.iterdir():
                if file.name.startswith(f"{self.prefix.name}."):
                    Path(folder, "model" + file.name.removeprefix(self.prefix.name)).symlink_to(file.resolve())
            try:
                reader = tf.compat.v1.train.NewCheckpointReader(f"{folder}/model")
                return {name: _read(reader, *entries[name]) for name in variables}
            except (tf.errors.OpError, RuntimeError, IndexError, UnicodeError) as error:
                cause = str(error).replace(f"{folder}/model", str(self.prefix))
                raise FileError(f"the checkpoint is damaged or incomplete: {cause}") from None

    def _entries(self, nodes: Nodes) -> Iterator[tuple[str, tuple[bytes, bytes]]]:
        """For each variable, its key and which part of that entry it holds."""
        origin, listed = origins(nodes), dict[Port, list[bytes]]()

        def strings(port: Port) -> list[bytes]:
            node = nodes.get(origin(port).node)
            if port not in listed and node and node.op in CONSTANTS and "value" in node.attrs:
                listed[port] = list(node.attrs["value"].tensor.string_val)
            return listed.get(port) or [b""]

        for node in ancestors(nodes, [Port.parse(self.restore_op).node]):
            if node.op in ("Assign", "AssignVariableOp") and len(node.inputs) == 2:
                variable, value = map(origin, node.inputs)
                restore = nodes.get(value.node)
                if restore and restore.op == "RestoreV2" and len(restore.inputs) == 3:
                    # As in any constant, the last value listed fills the rest.
                    key, part = (s[min(value.output, len(s) - 1)] for s in map(strings, restore.inputs[1:]))
                    yield variable.node, (key, part)


def _tensorflow() -> Any:
    try:
        return importlib.import_module("tensorflow")
    except ImportError:
        raise UnavailableError(
            "the model's weights are in a checkpoint, and reading that takes TensorFlow: "
            "pip install 'opkiln[tensorflow]'. The compiled module does not need it"
        ) from None


def _read(reader: Any, key: bytes, part: bytes) -> Array:
    """A partitioned variable has a `part` such as "10 4 5,5:-": the whole shape, then its start and length by axis."""
    with blame(f"entry {key.decode(errors='replace')!r}"):
        array = as_array(np.asarray(reader.get_tensor(key)))
        try:
            extents = [text.split(b",") for text in part.split()[-1].split(b":")] if part else []
            return array[(*(slice(None) if e == [b"-"] else slice(int(e[0]), sum(map(int, e))) for e in extents), ...)]
        except (ValueError, IndexError):
            raise FileError(f"{part!r} does not name a part of it") from None
