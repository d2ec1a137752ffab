"""Message classes for schema.proto: `protos.GraphDef`, and so for any message in it.

They come from a compiled descriptor in a pool of our own. Generated code would tie users to one protobuf release.
"""

from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_pool = descriptor_pool.DescriptorPool()
_schema = files("opkiln.dialects.tensorflow").joinpath("schema.binpb").read_bytes()
_pool.Add(descriptor_pb2.FileDescriptorSet.FromString(_schema).file[0])

DataType: Any = _pool.FindEnumTypeByName("opkiln.DataType")


def __getattr__(name: str) -> Any:
    try:
        return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"opkiln.{name}"))
    except KeyError:
        raise AttributeError(f"schema.proto has no message {name}") from None
