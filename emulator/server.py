"""Builds the shim, and answers the calls that it forwards. Each client process gets a server process of its own."""

import os
import socket
import struct
import subprocess
from pathlib import Path
from typing import NewType, NoReturn

from emulator.memory import BASE, HALF

# An argument of 32 bits, whose register's upper half holds anything.
Int = NewType("Int", int)
_RETURN, _READ, _READ_STRING, _WRITE, _EXIT = range(5)
_CALL, _REPLY = struct.Struct("13Q"), struct.Struct("4Q")


def build_shim(folder: Path, functions: list[str]) -> None:
    """IREE opens libcuda.so, and other libraries open libcuda.so.1."""
    listed = " ".join(f"X({number},{name})" for number, name in enumerate(functions))
    defines = [f"-DFUNCTIONS={listed}", f"-DBASE={BASE}UL", f"-DHALF={HALF}UL"]
    # Its connection must outlast a dlclose.
    linking = "-Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete"
    source, library = Path(__file__).with_name("shim.c"), folder / "libcuda.so.1"
    compiler = [os.environ.get("CC", "cc"), "-std=gnu11", "-w", "-shared", "-fPIC", "-pthread"]
    subprocess.run([*compiler, linking, *defines, source, "-o", library], check=True)
    (folder / "libcuda.so").symlink_to(library.name)


class Client:
    """The process that calls the driver. While a call lasts, its shim reads and writes its memory on request."""

    def __init__(self, connection: socket.socket, memory_file: int) -> None:
        socket.send_fds(connection, [b"\0"], [memory_file])
        self._connection, self._reader = connection, connection.makefile("rb")
        self._unsent = b""
        self.thread = 0

    def next_call(self) -> tuple[int, list[int]]:
        function, self.thread, *arguments = _CALL.unpack(self._receive(_CALL.size))
        return function, arguments

    def finish(self, status: int, callback: int = 0, argument: int = 0) -> None:
        self._send(_RETURN, status, callback, argument)

    def end(self, status: int) -> NoReturn:
        """Makes the client's process exit."""
        self._send(_EXIT, status)
        raise ConnectionResetError

    def read(self, address: int, size: int) -> bytes:
        self._send(_READ, address, size)
        return self._receive(size)

    def read_string(self, address: int) -> str:
        self._send(_READ_STRING, address)
        return self._receive(int.from_bytes(self._receive(8), "little")).decode()

    def read_words(self, address: int, count: int) -> tuple[int, ...]:
        return struct.unpack(f"{count}Q", self.read(address, 8 * count))

    def write(self, address: int, data: bytes) -> None:
        self._unsent += _REPLY.pack(_WRITE, address, len(data), 0) + data

    def put(self, address: int, value: int, size: int = 8) -> None:
        if address:
            self.write(address, value.to_bytes(size, "little"))

    def _send(self, action: int, first: int, second: int = 0, third: int = 0) -> None:
        self._connection.sendall(self._unsent + _REPLY.pack(action, first, second, third))
        self._unsent = b""

    def _receive(self, size: int) -> bytes:
        if len(data := self._reader.read(size)) < size:
            raise ConnectionResetError
        return data
