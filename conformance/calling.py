"""Calling a module in each way that a user's calls go. Needs no compiler."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from opkiln.conformance.outcomes import Backend, Outcome
from opkiln.errors import UnavailableError
from opkiln.runtime import gpu_session, gpus
from opkiln.runtime.module import Module
from opkiln.signature import Array


def is_emulated(target: str, device: str | None) -> bool:
    try:
        return target in gpus.APIS and "emulated" in gpus.find(target, gpus.index_of(device, target)).description
    except UnavailableError:
        return False


def results(module: Module, inputs: Sequence[Array], backend: Backend) -> list[list[Array]]:
    """Those of each call that is judged. On CUDA, IREE makes the first call and opkiln's launcher the later ones."""
    if backend.target != "cuda":
        return [module.run(inputs)]
    if backend.emulated:
        # A second call would double the time.
        with _launching_at_once():
            return [module.run(inputs)]
    # The first results stay on the device, or else the second call would find the right values in reused memory.
    calls = [module.call_on_device(*inputs) for _ in range(gpu_session.CALLS_BEFORE_LAUNCHER + 1)]
    return [list(map(np.asarray, call if isinstance(call, tuple) else [call])) for call in calls]


def worst(outcomes: Sequence[Outcome]) -> Outcome:
    """Of a case's outcomes for each of those calls. A later call is named, since `iree-run-module` cannot repeat it."""
    if (found := max(outcomes, key=lambda outcome: outcome.error)) is outcomes[0]:
        return found
    return replace(found, verdict=replace(found.verdict, detail=f"from the second call on, {found.detail}"))


@contextmanager
def _launching_at_once() -> Iterator[None]:
    usual, gpu_session.CALLS_BEFORE_LAUNCHER = gpu_session.CALLS_BEFORE_LAUNCHER, 0
    try:
        yield
    finally:
        gpu_session.CALLS_BEFORE_LAUNCHER = usual
