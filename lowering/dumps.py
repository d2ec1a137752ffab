"""The IR after each pass, with the pass's time and what its rewrites did."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opkiln.dialects.stablehlo.mlir import Module
from opkiln.errors import accessing
from opkiln.lowering.rewrites.driver import Remark

_LONGEST_CONSTANT = 16


class PassDump:
    """Writes `00-input.mlir` and so on into a folder, and `passes.txt` with the summary."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._count, self._lines = folder, 0, list[str]()

    def add(self, name: str, seconds: float, module: Module | None = None, remarks: Sequence[Remark] = ()) -> None:
        title = f"{self._count:02}-{name}"
        self._count += 1
        self._lines.append(f"{title:36}{1000 * seconds:10.1f} ms")
        applied = Counter(remark.rewrite for remark in remarks if remark.reason is None)
        self._lines += [f"    {rewrite}: applied {count}" for rewrite, count in applied.items()]
        declined = dict.fromkeys(remark for remark in remarks if remark.reason is not None)
        self._lines += [f"    {rewrite}: declined {node!r}: {reason}" for rewrite, node, reason in declined]
        with accessing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / "passes.txt").write_text("\n".join([*self._lines, ""]), "utf-8")
            if module is not None:
                whole: Any = module.operation
                (self._folder / f"{title}.mlir").write_text(
                    whole.get_asm(large_elements_limit=_LONGEST_CONSTANT), "utf-8"
                )
