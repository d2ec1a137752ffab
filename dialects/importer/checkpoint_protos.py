"""The fields of a checkpoint's messages that opkiln reads, under TensorFlow's names and numbers."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from opkiln.dialects.importer.sorted_table import damaged
from opkiln.dialects.tensorflow import protos

_FIELDS = {
    "BundleHeaderProto": ["int32 num_shards 1", "int32 endianness 2", "BundleVersion version 3"],
    "BundleVersion": ["int32 min_consumer 2"],
    "BundleEntryProto": [
        "int32 dtype 1",
        "TensorShapeProto shape 2",
        "int32 shard_id 3",
        "uint64 offset 4",
        "uint64 size 5",
        "fixed32 crc32c 6",
        "repeated TensorSliceProto slices 7",
    ],
    "TensorSliceProto": ["repeated Extent extent 1"],
    "Extent": ["int64 start 1", "int64 length 2"],
    # Those of the first format, which has no index.
    "SavedTensorSlices": ["SavedTensorSliceMeta meta 1", "SavedSlice data 2"],
    "SavedTensorSliceMeta": ["repeated SavedSliceMeta tensor 1"],
    "SavedSliceMeta": ["bytes name 1", "TensorShapeProto shape 2", "int32 type 3"],
    "SavedSlice": ["bytes name 1", "TensorSliceProto slice 2", "TensorProto data 3"],
}


def _classes() -> dict[str, Any]:
    schema, pool = protos.TensorProto.DESCRIPTOR.file, descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(schema.serialized_pb)
    file = descriptor_pb2.FileDescriptorProto(name="checkpoint.proto", package=schema.package, dependency=[schema.name])
    for name, fields in _FIELDS.items():
        message = file.message_type.add(name=name)
        for *repeated, kind, title, number in map(str.split, fields):
            typed: Any = {"type": f"TYPE_{kind.upper()}"} if kind.islower() else {"type_name": kind}
            label = "LABEL_REPEATED" if repeated else "LABEL_OPTIONAL"
            message.field.add(name=title, number=int(number), label=label, **typed)
    pool.Add(file)
    return {n: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{schema.package}.{n}")) for n in _FIELDS}


_CLASSES = _classes()


def parse(kind: str, content: bytes) -> Any:
    try:
        return _CLASSES[kind].FromString(content)
    except DecodeError:
        raise damaged(f"its {kind} does not parse") from None
