"""Linux's limits on how much processor time a process gets, as containers and systemd set them with cgroups."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def cores(root: Path = Path("/")) -> float:
    """How many cores' worth of time this process may use: the least quota of its cgroup and those above it."""
    return min(map(_quota, _cgroups(root)), default=math.inf)


def _cgroups(root: Path) -> Iterator[Path]:
    """In a container the process's path may be the host's, of which only the end is mounted, as the top folder."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            # Version 2 has one tree with no name. Version 1 has one for each set of controllers.
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (own, *own.parents))


def _quota(cgroup: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError):
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            return int(quota) / int(period) if quota.isdecimal() else math.inf
    return math.inf
