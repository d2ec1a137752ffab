"""Check and time this kit's modules on this machine's GPU, and write one JSON file. Needs no network or compiler."""

import argparse
import os
import sys
import time
import zipfile
from contextlib import closing
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory

KIT = Path(__file__).resolve().parent


def main(scratch: Path) -> int:
    for wheel in KIT.glob("*.whl"):
        if not any(distributions(name=wheel.name.split("-")[0])):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch / "site")
    # Workers inherit this path.
    sys.path.insert(1, str(scratch / "site"))
    # There are as many processes as cores, and BLAS's threads would spin on after a reference.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    import contents
    import summary
    from parts import Run

    parser = argparse.ArgumentParser(description=__doc__)
    contents.add_selection(parser)
    parser.add_argument("--output", "-o", type=Path, default="results.json", help="(default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=0.05, help="for one measurement (default: %(default)s)")
    parser.add_argument("--limit", type=float, default=450, help="seconds after which a part starts nothing more")
    parser.add_argument("--timeout", type=float, default=120, help="seconds after which one module has hung")
    parser.add_argument("--no-trace", action="store_true", help="leave out the times of single kernels")
    parser.add_argument("--torch-device", default="cuda", help="'cpu' rehearses PyTorch's side without a GPU")
    given = parser.parse_args()

    left = [entry for entry in contents.entries(KIT) if given.only.search(str(entry))]
    has_bundle, built = (KIT / contents.BUNDLE).exists(), (KIT / "parts.txt").read_text().split()
    with closing(Run(KIT, scratch, given.output, given.limit, given.timeout)) as run:
        for part in filter((given.part or built).__contains__, contents.PARTS):
            start, chosen = time.monotonic(), [entry for entry in left if entry.is_in(part)]
            if part in contents.CONFORMANCE and has_bundle:
                run.conform(contents.CONFORMANCE[part], given.op)
            elif chosen:
                run.time(chosen, given.seconds, given.torch_device, not given.no_trace)
                left = [entry for entry in left if entry not in chosen]
            else:
                continue
            run.report["seconds"][part] = round(time.monotonic() - start, 1)
            run.save()
    if not run.report["seconds"]:
        parser.error("the kit holds nothing that these options choose")
    faults = list(summary.faults(run.report))
    print("\n".join([*summary.lines(run.report), *faults, f"Seconds: {run.report['seconds']}"]))
    return bool(faults)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
