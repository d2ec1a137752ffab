"""The call to IREE's compiler, in a process of its own so that a crash there is only an error here."""

import inspect
import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

from iree.compiler.tools.binaries import find_tool

from opkiln.errors import BackendError, accessing
from opkiln.lowering import cache

FLAGS = (
    "--iree-input-type=stablehlo",
    "--iree-input-demote-f64-to-f32=false",
    "--iree-input-demote-i64-to-i32=false",
    # The builders have folded what can be, and IREE would compile a second module to do the same.
    "--iree-opt-const-eval=false",
    # A diagnostic would otherwise print the weights.
    "--mlir-print-op-on-diagnostic=false",
    "--iree-vm-bytecode-module-output-format=flatbuffer-binary",
    "--iree-vm-emit-polyglot-zip=false",
)


def versions() -> dict[str, str]:
    return {"opkiln": version("opkiln"), "iree": version("iree-base-compiler")}


def compile_bytecode(
    bytecode: bytes, target_flags: Sequence[str], patch: Callable[[bytes], bytes] | None = None
) -> bytes:
    """`patch` may change IREE's own module, once that holds the generated executables."""
    flags = [*FLAGS, *target_flags]

    def make() -> bytes:
        if patch is None:
            return run_compiler(bytecode, flags)
        halfway = run_compiler(bytecode, [*flags, "--compile-to=executable-targets", "--emit-mlir-bytecode"])
        return run_compiler(patch(halfway), [*flags, "--compile-from=executable-targets"])

    # The version alone would miss a change to `patch` in a clone.
    patching = [Path(inspect.getfile(patch)).read_bytes()] if patch else []
    key = cache.key_of([bytecode, *patching, *(text.encode() for text in (*flags, *versions().values()))])
    return cache.fetch(key, make)


def run_compiler(source: bytes, flags: Sequence[str]) -> bytes:
    # A compiler that is stopped leaves its object files behind, so they go in a folder that is removed here.
    with accessing("the folder for temporary files"):
        scratch = tempfile.TemporaryDirectory(prefix="opkiln-", ignore_cleanup_errors=True)
    command = [_tool("iree-compile"), "-", *flags]
    with scratch as folder, accessing(command[0]):
        done = subprocess.run(command, input=source, capture_output=True, cwd=folder, env=os.environ | _environment())
    if done.returncode == -signal.SIGINT:
        # Ctrl-C reaches the compiler too, and only the main thread hears of it by itself.
        raise KeyboardInterrupt
    if done.returncode:
        # What follows this plea is a stack dump, which the reproducer can give again.
        diagnostics = done.stderr.decode(errors="replace").partition("Please report issues")[0]
        lines = [line[:200] for line in diagnostics.splitlines()[:6]]
        if "Linking failed" in diagnostics:
            # IREE does not notice that it could write only part of an object file.
            lines.append(f"The likely cause is that {tempfile.gettempdir()} is full; TMPDIR can name another folder.")
        raise BackendError("\n".join([_describe(done.returncode), *lines, _keep_reproducer(source, flags)]))
    return done.stdout


def _environment() -> dict[str, str]:
    """IREE hands these two paths to a shell without quoting them."""
    return {"TMPDIR": ".", "IREE_LLVM_EMBEDDED_LINKER_PATH": shlex.quote(_tool("iree-lld"))}


def _tool(name: str) -> str:
    return str(Path(find_tool(name)).absolute())


def _describe(status: int) -> str:
    if status == -signal.SIGKILL:
        return "IREE's compiler was killed, most often for lack of memory"
    if status < 0:
        return f"IREE's compiler crashed ({signal.strsignal(-status)})"
    return f"IREE could not compile the program (exit status {status}):"


def _keep_reproducer(source: bytes, flags: Sequence[str]) -> str:
    text = "\n".join(map(shlex.quote, flags)).encode()
    key = cache.key_of([source, text])
    program, flag_file = cache.folder() / f"{key}.mlirbc", cache.folder() / f"{key}.flags"
    if not cache.store({program: [source], flag_file: [text]}):
        return f"No reproducer was kept: {cache.folder()} cannot be written, or the cache's size limit is too low."
    settings = [f"{name}={value}" for name, value in _environment().items()]
    command = shlex.join(["env", *settings, "iree-compile", str(program), f"@{flag_file}", "-o", os.devnull])
    return f"To reproduce it (the first file holds the program's weights):\n{command}"
