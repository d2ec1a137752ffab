"""Record the names and dtypes of each op's outputs from the installed TensorFlow, for the importer."""

from pathlib import Path

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python.framework import op_def_registry

from opkiln.dialects.tensorflow import protos
from opkiln.dialects.tensorflow.ops import OPS

ops = protos.OpList()
for definition in filter(None, map(op_def_registry.get, sorted({*dir(tf.raw_ops), *dir(gen_xla_ops), *OPS}))):
    op = protos.OpDef.FromString(definition.SerializeToString())
    used = {name for arg in op.output_arg for name in (arg.type_attr, arg.number_attr, arg.type_list_attr)}
    defaults = [attr for attr in op.attr if attr.name in used and attr.HasField("default_value")]
    ops.op.add(name=op.name, output_arg=op.output_arg, attr=defaults)
ops.DiscardUnknownFields()
Path(__file__).resolve().parent.parent.joinpath("dialects/importer/op_outputs.binpb").write_bytes(
    ops.SerializeToString()
)
