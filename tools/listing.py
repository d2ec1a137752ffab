"""`opkiln devices`."""

from typing import Any

import click

from opkiln.errors import UnavailableError
from opkiln.tools import options


@click.command("devices", epilog="Example: opkiln run model.vmfb --device vulkan:1 --input x=x.npy")
@options.as_json
def devices_command(as_json: bool) -> None:
    """List the devices that modules can run on, and say why a target has none."""
    from opkiln.runtime import gpus, processor

    cores = processor.usable_cores()
    about = f"{processor.machine()}, {cores} core{'s' * (cores > 1)}"
    found: list[dict[str, Any]] = [{"device": "cpu", "kind": "cpu", "description": about, "features": []}]
    absent = {}
    for api in gpus.APIS:
        try:
            present = gpus.present(api)
        except UnavailableError as error:
            present, absent[api] = [], str(error)
        for gpu in present:
            try:
                found.append(
                    {"device": str(gpu), "kind": gpu.kind, "description": gpu.description, "features": gpu.features}
                )
            except UnavailableError as error:
                absent[str(gpu)] = str(error)
    if as_json:
        options.show_json({"devices": found, "unavailable": absent})
        return
    rows = [(row["device"], row["kind"], row["description"], ", ".join(row["features"])) for row in found]
    options.show(options.table(["Device", "Kind", "Description", "Features"], rows), *absent.values())
