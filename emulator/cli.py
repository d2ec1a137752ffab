"""The command line of scripts/emulate-cuda."""

import contextlib
import ctypes
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from typing import NoReturn

import click

from emulator import driver
from emulator.device import ARCHITECTURES, Settings
from emulator.errors import FAULT_STATUS
from emulator.server import build_shim

_PR_SET_PDEATHSIG, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--arch", type=click.Choice(list(ARCHITECTURES)), default="sm_90", show_default=True)
@click.option("--devices", type=click.IntRange(1), default=1, show_default=True, help="How many devices there are.")
@click.option("--counts", type=click.Path(dir_okay=False, path_type=Path), help="Append a JSON line for each launch.")
@click.option("--sample", type=click.IntRange(1), help="Run only this many blocks of a launch. Results are not valid.")
@click.option("--keep-going", is_flag=True, help="After a fault, fail a process's later calls and do not end it.")
@click.argument("command", nargs=-1, required=True)
@click.pass_obj
def main(
    environment: dict[str, str],
    arch: str,
    devices: int,
    counts: Path | None,
    sample: int | None,
    keep_going: bool,
    command: tuple[str, ...],
) -> None:
    """Run COMMAND with an emulated CUDA device. If a kernel faults, the exit status is not 0."""
    with tempfile.TemporaryDirectory(prefix="emulated-cuda-") as name, socket.socket(socket.AF_UNIX) as listener:
        folder = Path(name)
        settings = Settings(arch, devices, counts, sample, keep_going, folder / "faults")
        listener.bind(str(folder / "socket"))
        listener.listen()
        build_shim(folder, driver.FUNCTIONS)
        if not (server := _fork()):
            _accept(listener, settings)
        libraries = os.pathsep.join(filter(None, [name, environment.get("LD_LIBRARY_PATH")]))
        environment |= {"LD_LIBRARY_PATH": libraries, "EMULATED_CUDA_SOCKET": listener.getsockname()}
        try:
            status = _run(command, environment)
        finally:
            os.kill(server, signal.SIGKILL)
            os.waitpid(server, 0)
        if settings.faults.exists():
            faults = settings.faults.read_text().splitlines()
            click.echo(f"emulate-cuda: {len(faults)} fault(s), the first in {faults[0]}", err=True)
            status = status or FAULT_STATUS
    sys.exit(status)


def _run(command: tuple[str, ...], environment: dict[str, str]) -> int:
    try:
        process = subprocess.Popen(command, env=environment)
    except OSError as error:
        raise click.ClickException(f"cannot run {command[0]}: {error.strerror}") from None
    signal.signal(signal.SIGTERM, lambda number, _: process.send_signal(number))
    # The terminal interrupts the command itself.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    status = process.wait()
    return status if status >= 0 else 128 - status


def _fork() -> int:
    """The child dies with its parent, even in the middle of a kernel."""
    if not (child := os.fork()):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    return child


def _exit_on_hangup(connection: socket.socket) -> NoReturn:
    """A kernel that never ends must not outlive a client that was killed for it."""
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    poll.poll()
    os._exit(0)


def _accept(listener: socket.socket, settings: Settings) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # Every instruction makes an array, and malloc would map and unmap each.
    for option, size in ((_M_TRIM_THRESHOLD, 256 << 20), (_M_MMAP_THRESHOLD, 32 << 20)):
        ctypes.CDLL(None).mallopt(option, size)
    try:
        while True:
            connection, _ = listener.accept()
            if not _fork():
                threading.Thread(target=_exit_on_hangup, args=[connection], daemon=True).start()
                with contextlib.suppress(ConnectionError):
                    driver.Driver(connection, settings).serve()
                break
            connection.close()
    except Exception as error:
        traceback.print_exc()
        settings.record_fault(f"the emulator itself: {error!r}")
    finally:
        os._exit(0)
