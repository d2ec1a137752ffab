"""Timing engines one after another, each alone in a process, and showing the ratios."""

import multiprocessing
import os
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click

from opkiln.runtime.profiling import time_calls

# Left alone, OpenVINO drops to bfloat16 where the processor has that.
OPENVINO_SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
rounds_option = click.option("--rounds", default=2, show_default=True, help="A figure is the best of so many medians.")
chart_option = click.option("--chart", type=click.Path(path_type=Path), help="An image to draw the ratios in.")


def median_time(call: Callable[[], Any]) -> tuple[float, Any]:
    """With the last result. Each is held through the next call, as in a user's loop."""
    last: deque[Any] = deque(maxlen=1)
    return statistics.median(time_calls(lambda: last.append(call()), 0.6)), last[0]


def race(
    measure: Callable[[str, Any], dict[str, float]], engines: Sequence[str], jobs: Any, rounds: int, chart: Path | None
) -> None:
    """`measure(engine, jobs)` gives milliseconds by job. The first engine is opkiln."""
    # The references' BLAS threads would still be spinning when the next timing starts.
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "TF_ENABLE_ONEDNN_OPTS": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
    best: dict[str, dict[str, float]] = {}
    for engine in list(engines) * rounds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as alone:
            for name, ms in alone.submit(measure, engine, jobs).result().items():
                row = best.setdefault(name, {})
                row[engine] = min(ms, row.get(engine, ms))

    ratios = {name: min(list(row.values())[1:]) / row["opkiln"] for name, row in best.items() if len(row) > 1}
    print("| Milliseconds a call |", " | ".join(engines), "| Ratio |\n" + "|---" * (len(engines) + 2) + "|")
    for name, ratio in ratios.items():
        cells = [f"{best[name][engine]:.3g}" if engine in best[name] else "" for engine in engines]
        print(f"| {name} |", " | ".join(cells), f"| {ratio:.2f} |")
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios.values()):.2f}")
    if chart:
        draw_chart(ratios, chart)


def draw_chart(ratios: dict[str, float], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "opkiln", "font.size": 9}
    ordered = dict(sorted(ratios.items(), key=lambda item: item[1]))
    figure, axes = plt.subplots(figsize=(8, 0.8 + 0.23 * len(ordered)), layout="constrained")
    colours = ["#2f7ed8" if ratio >= 1 else "#d9822b" for ratio in ordered.values()]
    axes.bar_label(axes.barh(list(ordered), list(ordered.values()), color=colours), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("The fastest peer's time over opkiln's (above 1, opkiln is faster)")
    axes.margins(x=0.08, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
