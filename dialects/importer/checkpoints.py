"""The values of variables.

A model's restore op is never run. It only shows which entry of the checkpoint goes into which variable, in
TensorFlow 1 and 2 alike.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from opkiln.dialects.importer.checkpoint_files import Bundle, FirstFormat, Stored, box_of
from opkiln.dialects.importer.nodes import CONSTANTS, Nodes, Port, ancestors, origins
from opkiln.errors import FileError, accessing, blame, require
from opkiln.signature import Array

FREEZING = "export the model as a SavedModel, or freeze it with tf.compat.v1.graph_util.convert_variables_to_constants"
# Their inputs are the file, the keys, and then any parts of those.
_RESTORES = ("RestoreV2", "RestoreSlice", "Restore")


class Checkpoint(NamedTuple):
    folder: Path
    # The files are STEM.index and STEM.data-*. The stem may be empty.
    stem: str
    restore_op: str

    def values(self, nodes: Nodes, variables: Sequence[str]) -> dict[str, Array]:
        entries = dict(self._entries(nodes))
        for name in variables:
            require(name in entries, f"variable {name!r} is not among those that the model's checkpoint restores")
        with accessing(self.folder / f"{self.stem}.index"):
            files = self._files()
        with accessing(files[0]):
            reader = Bundle(files[0]) if files[0].name.endswith(".index") else FirstFormat(files)
            values = {}
            for name in variables:
                key, part = entries[name]
                with blame(f"entry {key.decode(errors='replace')!r}"):
                    values[name] = _read(reader.find(key), part)
            return values

    def _files(self) -> list[Path]:
        """An index, or the shards of the first format."""
        beside = sorted(file for file in self.folder.glob("*") if file.is_file())

        def named(ending: str) -> list[Path]:
            return [file for file in beside if re.fullmatch(re.escape(self.stem) + ending, file.name)]

        if found := named(r"\.index") or named(r"(-\d{5}-of-\d{5})?"):
            return found
        # Training often writes the graph once, and numbers only the weights by their step.
        if len(steps := named(r"(\.ckpt|(\.ckpt)?-\d+)\.index")) == 1:
            return steps
        others = [file.name for file in beside if file.name.endswith(".index")]
        advice = (
            f"; to use {others[-1]}, copy the graph's file to {others[-1].removesuffix('index')}meta" if others else ""
        )
        raise FileError(f"is missing, and with it the model's weights{advice}")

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
                if restore and restore.op in _RESTORES and len(restore.inputs) in (2, 3):
                    # As in any constant, the last value listed fills the rest.
                    key, *part = (s[min(value.output, len(s) - 1)] for s in map(strings, restore.inputs[1:]))
                    yield variable.node, (key, b"".join(part))


def _read(stored: Stored, part: bytes) -> Array:
    """A partitioned variable has a `part` such as "10 4 5,5:-": the whole shape, then its start and length by axis."""
    if not part:
        return stored.read(stored.whole)
    try:
        pairs = [None if text == b"-" else text.split(b",") for text in part.split()[-1].split(b":")]
        extents = [(int(pair[0]), int(pair[1])) if pair else None for pair in pairs]
    except (ValueError, IndexError):
        raise FileError(f"{part!r} does not name a part of it") from None
    return stored.read(box_of(extents, stored.whole))
