"""TensorBoard's messages and their framing, without the tensorboard package."""

import functools
import struct
from collections.abc import Iterator
from typing import Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

# The fields that we use, the same on the wire as TensorBoard's: an enum is an integer, and a map
# is a repeated pair. In proto2, a zero or False that has been set is written.
_SCHEMA = """
name: "events.proto" syntax: "proto2"
message_type { name: "Histogram"
  field { name: "min" number: 1 type: TYPE_DOUBLE }
  field { name: "max" number: 2 type: TYPE_DOUBLE }
  field { name: "num" number: 3 type: TYPE_DOUBLE }
  field { name: "sum" number: 4 type: TYPE_DOUBLE }
  field { name: "sum_squares" number: 5 type: TYPE_DOUBLE }
  field { name: "bucket_limit" number: 6 label: LABEL_REPEATED type: TYPE_DOUBLE }
  field { name: "bucket" number: 7 label: LABEL_REPEATED type: TYPE_DOUBLE } }
message_type { name: "Tensor"
  field { name: "dtype" number: 1 type: TYPE_INT32 }
  field { name: "float_val" number: 5 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "PluginData"
  field { name: "plugin_name" number: 1 type: TYPE_STRING }
  field { name: "content" number: 2 type: TYPE_BYTES } }
message_type { name: "Metadata"
  field { name: "plugin_data" number: 1 type: TYPE_MESSAGE type_name: ".PluginData" } }
message_type { name: "Value"
  field { name: "tag" number: 1 type: TYPE_STRING }
  field { name: "simple_value" number: 2 type: TYPE_FLOAT }
  field { name: "histo" number: 5 type: TYPE_MESSAGE type_name: ".Histogram" }
  field { name: "tensor" number: 8 type: TYPE_MESSAGE type_name: ".Tensor" }
  field { name: "metadata" number: 9 type: TYPE_MESSAGE type_name: ".Metadata" } }
message_type { name: "Summary"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".Value" } }
message_type { name: "SessionLog"
  field { name: "status" number: 1 type: TYPE_INT32 } }
message_type { name: "Event"
  field { name: "wall_time" number: 1 type: TYPE_DOUBLE }
  field { name: "step" number: 2 type: TYPE_INT64 }
  field { name: "file_version" number: 3 type: TYPE_STRING }
  field { name: "summary" number: 5 type: TYPE_MESSAGE type_name: ".Summary" }
  field { name: "session_log" number: 7 type: TYPE_MESSAGE type_name: ".SessionLog" } }
message_type { name: "Setting"
  field { name: "number" number: 2 type: TYPE_DOUBLE }
  field { name: "text" number: 3 type: TYPE_STRING }
  field { name: "truth" number: 4 type: TYPE_BOOL } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".Setting" } }
message_type { name: "StartInfo"
  field { name: "hparams" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".Entry" }
  field { name: "start_time_secs" number: 5 type: TYPE_DOUBLE } }
message_type { name: "HParams"
  field { name: "session_start_info" number: 3 type: TYPE_MESSAGE type_name: ".StartInfo" } }
"""
FILE_VERSION = "brain.Event:2"
START = 1
FLOAT32 = 1

_HEADER = 12
_FOOTER = 4


@functools.cache
def message(name: str) -> Any:
    """The class of a message in the schema."""
    pool = descriptor_pool.DescriptorPool()  # Our own, so that no name clashes with TensorFlow's.
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def framed(payload: bytes) -> bytes:
    """One TFRecord."""
    length = struct.pack("<Q", len(payload))
    return length + _checksum(length) + payload + _checksum(payload)


def read_events(content: bytes) -> Iterator[tuple[Any, bytes]]:
    """Each event and its record. Like TensorBoard, it stops at one that a crash cut short."""
    start = 0
    while start < len(content):
        end = start + _HEADER + int.from_bytes(content[start : start + 8], "little") + _FOOTER
        record = content[start:end]
        if framed(record[_HEADER:-_FOOTER]) != record:
            return
        yield message("Event").FromString(record[_HEADER:-_FOOTER]), record
        start = end


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
