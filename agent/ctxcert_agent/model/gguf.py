"""A reader for GGUF headers (versions 2 and 3). No count or length in the file is trusted."""

import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ctxcert import limits
from ctxcert.errors import ConfigError

# Several times what the largest published models need, and small enough to refuse a bad file at once.
MAX_STRINGS = 3_000_000
_MAX_KEYS = 4096
MAX_TENSORS = 65_536
_MAX_NAME_BYTES = 256
_MAX_DIMENSIONS = 4
# Longer values are vocabularies and templates, which are stepped over.
_MAX_KEPT_BYTES = 2048
_CHUNK_BYTES = 2**18

# The types of metadata values. A scalar's is given with its format for `struct`.
_STRING = 8
_ARRAY = 9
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
    39: ("MXFP4", 32, 17), 40: ("NVFP4", 64, 36), 41: ("Q1_0", 128, 18),
}
# llama.cpp's names for the values of general.file_type.
FILE_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K", 11: "Q3_K_S",
    12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M", 18: "Q6_K",
    19: "IQ2_XXS", 20: "IQ2_XS", 21: "Q2_K_S", 22: "IQ3_XS", 23: "IQ3_XXS", 24: "IQ1_S", 25: "IQ4_NL",
    26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M", 30: "IQ4_XS", 31: "IQ1_M", 32: "BF16",
    36: "TQ1_0", 37: "TQ2_0", 38: "MXFP4_MOE", 39: "NVFP4", 40: "Q1_0",
}
# fmt: on


@dataclass(frozen=True)
class Tensor:
    """One array of weights."""

    name: str
    type_name: str | None  # None for a type that is newer than our table
    size_bytes: int


@dataclass(frozen=True)
class Header:
    """What one GGUF file says before its weights."""

    metadata: dict[str, object]  # a value too long to keep is None
    tensors: list[Tensor]
    string_count: int  # how many were stepped over, which is what reading a header costs


class _TensorEntry(NamedTuple):
    """A tensor as the header lists it. Entries sort by their place in the file."""

    offset: int  # from the start of the weights
    value_count: int
    type_id: int
    name: str


class _Cursor:
    """Reads a header from front to back, and refuses to go past the end of the file or past our limits."""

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
        if self.position > limits.GGUF_HEADER_BYTES:
            raise self.damaged(f"its header is over {limits.in_mib(limits.GGUF_HEADER_BYTES)}")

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
        if length > _MAX_NAME_BYTES:
            raise self.damaged(f"a name claims {length} bytes")
        return self.take(length).decode(errors="replace")

    def skip_strings(self, count: int) -> None:
        """Step over strings. Nearly all of a header is the vocabulary, so this works on chunks and decodes nothing."""
        self.strings_left -= count
        if self.strings_left < 0:
            raise self.damaged(f"it claims more than {MAX_STRINGS} strings")
        length_at = struct.Struct("<Q").unpack_from
        while count:
            chunk_bytes = min(_CHUNK_BYTES, count * 64, self.size - self.position)
            chunk = self.take(max(8, chunk_bytes))
            offset = 0
            last_offset = len(chunk) - 8  # at which a whole length still fits
            while count and offset <= last_offset:
                offset += 8 + length_at(chunk, offset)[0]
                count -= 1
            self.skip(offset - len(chunk))  # forward or back, to the start of the next string

    def value(self, kind: int) -> object:
        """Return the next metadata value, or None for one that is too long to keep."""
        if kind == _STRING:
            return self._string()
        if kind == _ARRAY:
            return self._array()
        scalars = self._scalars(kind, count=1)
        return scalars[0] if scalars else None

    def _string(self) -> str | None:
        length = self.integer(8)
        if length > _MAX_KEPT_BYTES:
            self.skip(length)
            return None
        return self.take(length).decode(errors="replace")

    def _array(self) -> list[object] | None:
        kind = self.integer(4)
        count = self.integer(8)
        if kind == _STRING:
            self.skip_strings(count)
            return None
        return self._scalars(kind, count)

    def _scalars(self, kind: int, count: int) -> list[object] | None:
        if kind not in _SCALARS:
            raise self.damaged(f"value type {kind} is not supported")
        size = count * struct.calcsize(_SCALARS[kind])
        if size > _MAX_KEPT_BYTES:
            self.skip(size)
            return None
        return list(struct.unpack(f"<{count}{_SCALARS[kind]}", self.take(size)))


def read_header(path: Path) -> Header:
    """Return the header of one GGUF file. Raises ConfigError if the file is not a sound one."""
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ConfigError(f"{path} is not a GGUF file; give one, or a folder with a config.json")
        cursor = _Cursor(file, path)
        cursor.skip(4)
        version = cursor.integer(4)
        if version not in (2, 3):
            raise cursor.damaged(f"its version is {version}; only little-endian 2 and 3 can be read")
        tensor_count = cursor.integer(8)
        key_count = cursor.integer(8)
        if tensor_count > MAX_TENSORS or key_count > _MAX_KEYS:
            raise cursor.damaged(f"it claims {tensor_count} tensors and {key_count} keys")
        metadata: dict[str, object] = {}
        for _ in range(key_count):
            key = cursor.name()
            if key in metadata:
                raise cursor.damaged(f"key {key!r} appears twice")
            metadata[key] = cursor.value(cursor.integer(4))
        tensors = _read_tensors(cursor, tensor_count, metadata.get("general.alignment", 32))
        return Header(metadata, tensors, string_count=MAX_STRINGS - cursor.strings_left)


def _read_tensors(cursor: _Cursor, count: int, alignment: object) -> list[Tensor]:
    """Return the tensors in the order of their data, after checking that each has a place of its own in the file."""
    if not isinstance(alignment, int) or alignment < 1:
        raise cursor.damaged(f"its alignment is {alignment!r}")
    entries = sorted(_read_tensor_entry(cursor) for _ in range(count))
    padding_bytes = -cursor.position % alignment
    data_bytes = cursor.size - cursor.position - padding_bytes
    tensors = []
    for index, entry in enumerate(entries):
        room_end = entries[index + 1].offset if index + 1 < count else data_bytes
        tensor = _sized_tensor(entry, room_bytes=room_end - entry.offset)
        end = entry.offset + tensor.size_bytes
        if end > data_bytes:
            raise cursor.damaged(f"tensor {entry.name!r} runs past the end of the file; is it truncated?")
        if end > room_end:
            raise cursor.damaged(f"tensor {entry.name!r} overlaps the next")
        tensors.append(tensor)
    return tensors


def _read_tensor_entry(cursor: _Cursor) -> _TensorEntry:
    name = cursor.name()
    rank = cursor.integer(4)
    if rank > _MAX_DIMENSIONS:
        raise cursor.damaged(f"tensor {name!r} claims {rank} dimensions")
    *dimensions, type_id, offset = struct.unpack(f"<{rank}QIQ", cursor.take(8 * rank + 12))
    return _TensorEntry(offset=offset, value_count=math.prod(dimensions), type_id=type_id, name=name)


def _sized_tensor(entry: _TensorEntry, room_bytes: int) -> Tensor:
    """Return the tensor with its size. A type newer than our table is sized by the room that it takes in the file."""
    if entry.type_id not in TENSOR_TYPES:
        return Tensor(entry.name, None, max(room_bytes, 1))
    type_name, block_values, block_bytes = TENSOR_TYPES[entry.type_id]
    return Tensor(entry.name, type_name, entry.value_count // block_values * block_bytes)
