"""A reader for GGUF headers (versions 2 and 3). No count or length in the file is trusted."""

import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ctxcert.errors import ConfigError

# Several times what the largest published models need, and small enough to refuse a bad file at once.
_MAX_HEADER_BYTES = 256 * 2**20
MAX_STRINGS = 3_000_000
_MAX_KEYS = 4096
MAX_TENSORS = 65_536
# Longer values are vocabularies and templates, which are stepped over.
_MAX_KEPT_BYTES = 2048
_CHUNK_BYTES = 2**18

_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}

# ggml's tensor types: name, values in a block, bytes in a block.
# fmt: off
TENSOR_TYPES = {
    0: ("F32", 1, 4), 1: ("F16", 1, 2), 2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20), 6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24), 8: ("Q8_0", 32, 34), 10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144), 13: ("Q5_K", 256, 176), 14: ("Q6_K", 256, 210), 15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66), 17: ("IQ2_XS", 256, 74), 18: ("IQ3_XXS", 256, 98), 19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18), 21: ("IQ3_S", 256, 110), 22: ("IQ2_S", 256, 82), 23: ("IQ4_XS", 256, 136),
    24: ("I8", 1, 1), 25: ("I16", 1, 2), 26: ("I32", 1, 4), 27: ("I64", 1, 8), 28: ("F64", 1, 8),
    29: ("IQ1_M", 256, 56), 30: ("BF16", 1, 2), 34: ("TQ1_0", 256, 54), 35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
}
# llama.cpp's names for the values of general.file_type.
FILE_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K", 11: "Q3_K_S",
    12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M", 18: "Q6_K",
    19: "IQ2_XXS", 20: "IQ2_XS", 21: "Q2_K_S", 22: "IQ3_XS", 23: "IQ3_XXS", 24: "IQ1_S", 25: "IQ4_NL",
    26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M", 30: "IQ4_XS", 31: "IQ1_M", 32: "BF16",
    36: "TQ1_0", 37: "TQ2_0", 38: "MXFP4_MOE",
}
# fmt: on


@dataclass(frozen=True)
class Tensor:
    name: str
    type_name: str | None
    size_bytes: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, object]  # a value too long to keep is None
    tensors: list[Tensor]
    strings: int  # how many were stepped over, which is what reading a header costs


class _Cursor:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self.file = file
        self.path = path
        self.size = os.fstat(file.fileno()).st_size
        self.position = 0
        self.strings_left = MAX_STRINGS

    def damaged(self, cause: str) -> ConfigError:
        return ConfigError(f"{self.path} is not a sound GGUF file: {cause}")

    def skip(self, count: int) -> None:
        self.position += count
        if self.position > self.size:
            raise self.damaged(f"its header runs past the end, at {self.size} bytes; is it truncated?")
        if self.position > _MAX_HEADER_BYTES:
            raise self.damaged(f"its header is over {_MAX_HEADER_BYTES >> 20} MiB")

    def take(self, count: int) -> bytes:
        self.file.seek(self.position)
        self.skip(count)
        data = self.file.read(count)
        if len(data) < count:
            raise self.damaged("it shrank while being read")
        return data

    def integer(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def name(self) -> str:
        length = self.integer(8)
        if length > 256:
            raise self.damaged(f"a name claims {length} bytes")
        return self.take(length).decode(errors="replace")

    def skip_strings(self, count: int) -> None:
        """Nearly all of a header is the vocabulary, so this loop works on chunks and decodes nothing."""
        self.strings_left -= count
        if self.strings_left < 0:
            raise self.damaged(f"it claims more than {MAX_STRINGS} strings")
        length_at = struct.Struct("<Q").unpack_from
        while count:
            chunk = self.take(max(8, min(_CHUNK_BYTES, count * 64, self.size - self.position)))
            offset, last = 0, len(chunk) - 8
            while count and offset <= last:
                offset += 8 + length_at(chunk, offset)[0]
                count -= 1
            self.skip(offset - len(chunk))

    def value(self, kind: int) -> object:
        if kind == _STRING:
            length = self.integer(8)
            if length <= _MAX_KEPT_BYTES:
                return self.take(length).decode(errors="replace")
            self.skip(length)
            return None
        is_array, count = kind == _ARRAY, 1
        if is_array:
            kind, count = self.integer(4), self.integer(8)
        if kind == _STRING:
            self.skip_strings(count)
            return None
        if kind not in _SCALARS:
            raise self.damaged(f"value type {kind} is not supported")
        size = count * struct.calcsize(_SCALARS[kind])
        if size > _MAX_KEPT_BYTES:
            self.skip(size)
            return None
        values = struct.unpack(f"<{count}{_SCALARS[kind]}", self.take(size))
        return list(values) if is_array else values[0]


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ConfigError(f"{path} is not a GGUF file; give one, or a folder with a config.json")
        cursor = _Cursor(file, path)
        cursor.skip(4)
        version = cursor.integer(4)
        if version not in (2, 3):
            raise cursor.damaged(f"its version is {version}; only little-endian 2 and 3 can be read")
        tensor_count, key_count = cursor.integer(8), cursor.integer(8)
        if tensor_count > MAX_TENSORS or key_count > _MAX_KEYS:
            raise cursor.damaged(f"it claims {tensor_count} tensors and {key_count} keys")
        metadata: dict[str, object] = {}
        for _ in range(key_count):
            key = cursor.name()
            if key in metadata:
                raise cursor.damaged(f"key {key!r} appears twice")
            metadata[key] = cursor.value(cursor.integer(4))
        tensors = _read_tensors(cursor, tensor_count, metadata.get("general.alignment", 32))
        return Header(metadata, tensors, MAX_STRINGS - cursor.strings_left)


def _read_tensors(cursor: _Cursor, count: int, alignment: object) -> list[Tensor]:
    if not isinstance(alignment, int) or alignment < 1:
        raise cursor.damaged(f"its alignment is {alignment!r}")
    entries = []
    for _ in range(count):
        name, rank = cursor.name(), cursor.integer(4)
        if rank > 4:
            raise cursor.damaged(f"tensor {name!r} claims {rank} dimensions")
        *dimensions, kind, offset = struct.unpack(f"<{rank}QIQ", cursor.take(8 * rank + 12))
        entries.append((offset, math.prod(dimensions), kind, name))
    entries.sort()
    data_bytes = cursor.size - (cursor.position + -cursor.position % alignment)
    tensors = []
    for index, (offset, values, kind, name) in enumerate(entries):
        end = entries[index + 1][0] if index + 1 < count else data_bytes
        # A type newer than our table is sized by the room that it takes in the file.
        type_name, size = None, max(end - offset, 1)
        if kind in TENSOR_TYPES:
            type_name, block_values, block_bytes = TENSOR_TYPES[kind]
            size = values // block_values * block_bytes
        if offset + size > data_bytes:
            raise cursor.damaged(f"tensor {name!r} runs past the end of the file; is it truncated?")
        if offset + size > end:
            raise cursor.damaged(f"tensor {name!r} overlaps the next")
        tensors.append(Tensor(name, type_name, size))
    return tensors
