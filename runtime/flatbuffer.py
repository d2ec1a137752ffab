"""Reading FlatBuffers in place, by the numbers of their fields."""

import struct
from typing import Any


class Table:
    def __init__(self, data: memoryview, reference: int) -> None:
        """`reference` is where the offset to the table is."""
        self._data = data
        self._start = self._follow(reference)
        self._fields = self._start - struct.unpack_from("<i", data, self._start)[0]

    def _follow(self, position: int) -> int:
        return position + int(struct.unpack_from("<I", self._data, position)[0])

    def _position(self, field: int) -> int:
        """0 for a field that is absent."""
        if 4 + 2 * field >= struct.unpack_from("<H", self._data, self._fields)[0]:
            return 0
        offset: int = struct.unpack_from("<H", self._data, self._fields + 4 + 2 * field)[0]
        return offset and self._start + offset

    def numbers(self, field: int, layout: str) -> tuple[Any, ...]:
        """A scalar or a struct, as the module `struct` spells it."""
        position = self._position(field)
        return struct.unpack_from(f"<{layout}", self._data if position else bytes(struct.calcsize(layout)), position)

    def _vector(self, field: int) -> tuple[int, int]:
        if not (position := self._position(field)):
            return 0, 0
        start = self._follow(position)
        return start + 4, struct.unpack_from("<I", self._data, start)[0]

    def content(self, field: int, item_size: int = 1) -> memoryview:
        start, count = self._vector(field)
        return self._data[start : start + count * item_size]

    def text(self, field: int) -> str:
        return str(self.content(field), "utf-8")

    def tables(self, field: int) -> list["Table"]:
        start, count = self._vector(field)
        return [Table(self._data, start + 4 * index) for index in range(count)]
