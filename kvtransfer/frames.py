"""Encodes a `LinkResponse` without letting protobuf copy its `data`, twice at each end.

The result is still an ordinary protobuf message: fields may come in any order, and a length may
be padded. `data` goes first with a three-byte length, so its bytes start at offset 4, aligned.
"""

from kvrelay.v1 import transfer_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["TransferService"].full_name

_DATA_TAG = pb.LinkResponse.DATA_FIELD_NUMBER << 3 | 2
_MAX_DATA_BYTES = (1 << 21) - 1


def encode(message: pb.LinkResponse, data: memoryview | None = None) -> bytes:
    if data is None:
        return message.SerializeToString()
    size = len(data)
    assert size <= _MAX_DATA_BYTES
    prefix = bytes([_DATA_TAG, 0x80 | size & 0x7F, 0x80 | size >> 7 & 0x7F, size >> 14])
    return b"".join([prefix, data, message.SerializeToString()])


def decode(frame: bytes) -> tuple[pb.LinkResponse, memoryview]:
    if frame[0] != _DATA_TAG:
        return pb.LinkResponse.FromString(frame), memoryview(b"")
    end = 4 + (frame[1] & 0x7F | (frame[2] & 0x7F) << 7 | frame[3] << 14)
    return pb.LinkResponse.FromString(frame[end:]), memoryview(frame)[4:end]
