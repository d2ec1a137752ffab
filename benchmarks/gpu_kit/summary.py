"""A run's report, as text."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

_TIMES = {"call_us": "call", "kernels_us": "kernels", "from_host_us": "from the host"}


def lines(report: dict[str, Any]) -> Iterator[str]:
    for target, device in report["devices"].items():
        yield f"{target}: {device.get('name') or device['failed']}"
    if (peer := report.get("peer")) and "torch" not in peer:
        yield f"cuDNN is skipped: {peer.get('skipped') or peer['failed']}"
    if report["modules"]:
        yield from _table(report)
    for target, result in report["conformance"].items():
        label = ", emulated" * report["devices"][target]["emulated"]
        yield f"Conformance on {target}{label}: {', '.join(f'{n} {what}' for what, n in result['counts'].items() if n)}"


def _table(report: dict[str, Any]) -> Iterator[str]:
    peers, ratios = {tuple(peer["problem"]): peer for peer in report["peers"]}, defaultdict(list)
    yield f"| Microseconds | Rank | {' | '.join(f'{way} | PyTorch | Ratio' for way in _TIMES.values())} | Tiling |"
    yield "|---" * 12 + "|"
    for ours in report["modules"]:
        theirs = peers.get((ours["name"], ours["dtype"], ours["size"]), {})
        kind = f"{ours['dtype']} {ours['target']}{', emulated' * ours['emulated']}"
        cells = [f"{ours['name']} {kind}{'' if ours.get('right') else ', NOT RIGHT'}", str(ours["rank"])]
        for key, way in _TIMES.items():
            cells += [f"{side[key]:.1f}" if key in side else "" for side in (ours, theirs)]
            has_ratio = ours.get("right") and key in ours and key in theirs and not ours["emulated"]
            cells.append(f"{theirs[key] / ours[key]:.2f}" if has_ratio else "")
            if has_ratio and ours["rank"] == 0:
                ratios[kind, way].append(theirs[key] / ours[key])
        tilings = ours.get("tilings", [])
        yield f"| {' | '.join(cells)} | {tilings[0][:90] if len(tilings) == 1 else ''} |"
    for (kind, way), values in ratios.items():
        yield f"Geometric mean of {len(values)} ratios, {kind}, {way}: {statistics.geometric_mean(values):.2f}"


def faults(report: dict[str, Any]) -> Iterator[str]:
    for target, device in report["devices"].items():
        if "failed" in device:
            yield f"{target}: {device['failed']}"
    for record in report["modules"] + report["peers"]:
        name = record.get("problem") or [record[key] for key in ("name", "dtype", "target", "rank")]
        if not record.get("right"):
            who = "PyTorch on " * ("problem" in record) + " ".join(map(str, name))
            yield f"{who}: {record.get('failed') or 'off by ' + str(record['error'])}"
    for target, result in report["conformance"].items():
        failed = sorted({case["op"] for case in result["cases"] if case["result"] in ("fail", "unavailable")})
        for ops, what in ((failed, "failed"), (result["not_run"], "ran out of time")):
            if ops:
                yield f"conformance on {target} {what}: {' '.join(ops)}"
