"""The dump of the pipeline's passes."""

import numpy as np
from click.testing import CliRunner
from helpers import ONES, small_model

import opkiln
from opkiln.compiler import find_target
from opkiln.lowering import pipeline
from opkiln.tools.cli import main


def test_each_pass_has_its_ir_and_its_time(tmp_path):
    model, folder = small_model()[0].save(tmp_path / "model.pb"), tmp_path / "passes"
    done = CliRunner().invoke(
        main, ["compile", str(model), "-o", str(tmp_path / "m.vmfb"), "--dump-passes", str(folder)]
    )
    assert done.exit_code == 0, done.output
    target = find_target("cpu", None)
    names = ["input", *(step.name for step in pipeline.passes(target, pipeline.Generator.of(target.unit, 0)))]
    files = sorted(folder.glob("*.mlir"))
    assert [file.stem[3:] for file in files] == names
    timed = [line.split()[0][3:] for line in (folder / "passes.txt").read_text().splitlines() if line.endswith(" ms")]
    assert timed == [*names, "iree-compile"]
    has_layer = ["stablehlo.convolution" in file.read_text() for file in files]
    assert has_layer.index(False) == names.index("select-layers")


def test_a_rewrite_says_why_it_declined(tmp_path):
    def pool(x):
        return opkiln.raw_ops.MaxPool(input=x, ksize=[1, 2, 2, 1], strides=ONES, padding="VALID")

    opkiln.compile(pool, opkiln.TensorSpec((1, 4, 4, None), np.float32), dump_passes=tmp_path)
    assert "to_kernel: declined 'MaxPool': a kernel needs a fixed size" in (tmp_path / "passes.txt").read_text()
