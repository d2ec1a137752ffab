"""`opkiln cache`."""

import click

from opkiln.tools import options


@click.command("cache")
@click.option("--clear", is_flag=True, help="Delete all compiled code and reproducers.")
@options.as_json
def cache_command(clear: bool, as_json: bool) -> None:
    """Show or clear the cache of compiled code.

    OPKILN_CACHE_DIR moves it, and OPKILN_CACHE_MIB sets its size limit.

    \b
    opkiln cache --clear
    """
    from opkiln.lowering import cache

    if clear:
        cache.clear()
    sizes, limit = cache.sizes(), cache.limit()
    total = sum(sizes.values())
    if as_json:
        options.show_json({"folder": cache.folder(), "files": len(sizes), "bytes": total, "limit": limit})
    else:
        options.show(f"{cache.folder()}: {len(sizes)} files, {total / 2**20:.1f} of {limit >> 20} MiB")
