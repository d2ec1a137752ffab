"""The parts of a run. Each adds to one report, which is saved at every step."""

import json
import shutil
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import timing
from contents import BUNDLE, Entry
from timing import Record

from opkiln.conformance import bundle, replay, report
from opkiln.conformance.workers import Pool, Trouble
from opkiln.runtime import processor
from opkiln.runtime.files import replacing

# Each holds a CUDA context, and more would only wait for the device.
_PROCESSES = min(processor.usable_cores(), 12)


class Run:
    def __init__(self, kit: Path, scratch: Path, output: Path, limit: float, timeout: float) -> None:
        self.report: Record = {"devices": {}, "modules": [], "peers": [], "conformance": {}, "seconds": {}}
        self._kit, self._scratch, self._output, self._limit, self._timeout = kit, scratch, output, limit, timeout
        self._deadline, self._stack = 0.0, ExitStack()
        self._worker = self._stack.enter_context(Pool(1, timeout))

    def close(self) -> None:
        self._stack.close()

    def _replace_worker(self) -> None:
        self.close()
        self._worker = self._stack.enter_context(Pool(1, self._timeout))

    def save(self) -> None:
        with replacing(self._output) as stream:
            stream.write(json.dumps(self.report, indent=1).encode())

    def _attempt(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """In the one process that times, so that PyTorch is imported once."""
        if time.monotonic() > self._deadline:
            return {"failed": "the part ran out of time"}
        try:
            return self._worker.attempt(function, *arguments)
        except Trouble as trouble:
            # After a fault in a kernel, CUDA fails all later work of that process.
            self._replace_worker()
            return {"failed": f"{trouble.fault}: {trouble.message}"[:1000]}

    def _has_device(self, target: str) -> bool:
        devices = self.report["devices"]
        if target not in devices:
            name = self._attempt(timing.describe_device, target)
            devices[target] = name if isinstance(name, dict) else {"name": name, "emulated": "emulated" in name.lower()}
        return "name" in devices[target]

    def time(self, chosen: Sequence[Entry], seconds: float, torch_device: str, traces: bool) -> None:
        self._deadline = time.monotonic() + self._limit
        chosen = [entry for entry in chosen if self._has_device(entry.target)]
        problems = list(dict.fromkeys(entry.problem for entry in chosen))
        with Pool(_PROCESSES, self._timeout) as pool, ThreadPoolExecutor(1) as meanwhile:
            peer = meanwhile.submit(self._attempt, timing.describe_peer, torch_device)

            def prepare(task: tuple[Any, ...]) -> None:
                # What fails here fails again when it is timed, and is reported then.
                with suppress(Trouble):
                    pool.attempt(*task)

            tasks: list[tuple[Any, ...]] = [(timing.save_expected, problem, self._scratch) for problem in problems]
            tasks += [(timing.warm_up, entry, self._kit) for entry in chosen if entry.target == "cuda"]
            list(pool.map(prepare, tasks))
            self.report["peer"] = peer.result()

        to_trace: list[tuple[Record, tuple[Any, ...]]] = []
        for entry in chosen:
            record = entry.problem._asdict() | {"target": entry.target, "rank": entry.rank}
            record["emulated"] = self.report["devices"][entry.target]["emulated"]
            self.report["modules"].append(record)
            record |= self._attempt(timing.time_module, entry, self._kit, self._scratch, seconds)
            if entry.target == "cuda":
                to_trace.append((record, (timing.trace_module, entry, self._kit)))
            if entry.rank == 0 and entry.problem in problems and "torch" in self.report["peer"]:
                problems.remove(entry.problem)
                peer_record = self._attempt(timing.time_peer, entry.problem, torch_device, self._scratch, seconds)
                self.report["peers"].append(peer_record := {"problem": list(entry.problem)} | peer_record)
                to_trace.append((peer_record, (timing.trace_peer, entry.problem, torch_device)))
            self.save()
        if traces and self.report["peer"].get("device") == "cuda":
            self._trace([(record, task) for record, task in to_trace if "failed" not in record])

    def _trace(self, tasks: Sequence[tuple[Record, tuple[Any, ...]]]) -> None:
        """Last, because a process that has been traced launches more slowly from then on."""
        failures = 0
        for record, task in tasks:
            traced = self._attempt(*task) if failures < 2 else {"failed": "tracing has failed twice in a row"}
            failures = failures + 1 if "failed" in traced else 0
            record |= {"trace_failed": traced["failed"]} if failures else traced
            self.save()
        self._replace_worker()

    def conform(self, target: str, ops: Sequence[str]) -> None:
        self._deadline = time.monotonic() + self._limit
        if not self._has_device(target):
            return
        folder = self._scratch / "bundle"
        if not folder.exists():
            shutil.unpack_archive(self._kit / BUNDLE, folder, filter="data")
        there = Counter(entry.op for entry in bundle.read_index(folder) if entry.target == target)
        wanted = [op for op, _ in there.most_common() if op in ops or not ops]
        result = self.report["conformance"][target] = {"counts": Counter(), "cases": [], "not_run": []}

        def replay_some(some: list[str]) -> Record:
            if time.monotonic() > self._deadline:
                return {"not_run": some}
            return json.loads(report.as_json(replay.replay(folder, some, [target], seconds=self._timeout)))

        # A few ops to a process: one kernel's fault fails the rest of those, and no others.
        count = min(len(wanted), 4 * _PROCESSES)
        with ThreadPoolExecutor(_PROCESSES) as threads:
            for done in threads.map(replay_some, [wanted[i::count] for i in range(count)]):
                result["counts"].update(done.get("counts", {}))
                result["cases"] += done.get("cases", [])
                result["not_run"] += done.get("not_run", [])
                self.save()
