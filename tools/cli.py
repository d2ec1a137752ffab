"""The `opkiln` command. Commands import what they need when they run, so that `--help` is quick."""

from typing import Any

import click

from opkiln.errors import Error
from opkiln.tools.benching import bench_command
from opkiln.tools.compiling import compile_command, run_command
from opkiln.tools.conforming import conformance_command
from opkiln.tools.inspecting import inspect_command


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(str(error)) from None
        except MemoryError as error:
            raise click.ClickException(f"out of memory: {error}") from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="opkiln", message="opkiln %(version)s")
def main() -> None:
    """Compile TensorFlow's ops and frozen graphs into modules that run without TensorFlow."""


for command in (compile_command, run_command, inspect_command, conformance_command, bench_command):
    main.add_command(command)
