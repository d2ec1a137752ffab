"""The `opkiln` command. Commands import what they need when they run, so that `--help` is quick."""

import errno
from typing import Any

import click

from opkiln.errors import Error
from opkiln.tools.benching import bench_command
from opkiln.tools.caching import cache_command
from opkiln.tools.checking import check_command
from opkiln.tools.compiling import compile_command
from opkiln.tools.conforming import conformance_command
from opkiln.tools.inspecting import inspect_command
from opkiln.tools.listing import devices_command
from opkiln.tools.running import run_command


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(str(error)) from None
        except OSError as error:
            if error.errno == errno.EPIPE:  # Click ends quietly when a reader such as `head` has had enough.
                raise
            raise click.ClickException(str(error)) from None
        except MemoryError as error:
            raise click.ClickException(f"out of memory: {error}") from None


_COMMANDS = [
    bench_command,
    cache_command,
    check_command,
    compile_command,
    conformance_command,
    devices_command,
    inspect_command,
    run_command,
]


@click.group(cls=_Commands, commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="opkiln", message="opkiln %(version)s")
def main() -> None:
    """Compile TensorFlow's ops and models into modules that run without TensorFlow.

    \b
    opkiln inspect model.pb
    opkiln compile model.pb --input x=1x224x224x3 -o model.vmfb
    opkiln run model.vmfb --input x=photo.jpg --resize crop
    """
