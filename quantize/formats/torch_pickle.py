"""Locates the tensors of a PyTorch .bin file without torch and without unpickling.

Both of torch's formats hold a small pickle that describes the tensors, beside their uncompressed bytes. The pickle's
opcodes are read as data: nothing that it names is imported or called.
"""

import io
import pickletools
import struct
import zipfile
from dataclasses import dataclass, replace
from typing import Any

from quantize.formats.safetensors_header import ReadRange
from quantize.formats.tensors import DTYPE_BYTES, MalformedFileError, Shape, Tensor, brief, parse_shape

# The size of the fixed part of a zip entry's header, which ends with the lengths of the two parts that follow.
ZIP_HEADER = 30

_MAX_PICKLE_BYTES = 2**23
_ZIP_MAGIC, _LEGACY_MAGIC = b"PK\x03\x04", 0x1950A86A20F9469CFC6C
_STORAGES = {
    **{"BFloat16": "BF16", "Half": "F16", "Float": "F32", "Double": "F64", "Bool": "BOOL"},
    **{"Byte": "U8", "Char": "I8", "Short": "I16", "Int": "I32", "Long": "I64"},
}
_LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "SHORT_BINSTRING")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, EOFError, struct.error)


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: str
    size: int


@dataclass(frozen=True)
class _View:
    storage: _Storage
    offset: int
    shape: Shape
    strides: Shape


def read_torch_file(file: str, size: int, first_bytes: bytes, read: ReadRange) -> dict[str, Tensor]:
    try:
        return (_read_zip if first_bytes.startswith(_ZIP_MAGIC) else _read_legacy)(file, size, read)
    except zipfile.BadZipFile:
        raise MalformedFileError("is truncated or damaged: its zip directory cannot be read") from None
    except (*_PARSE_ERRORS, NotImplementedError):
        raise MalformedFileError("is not a PyTorch file of weights") from None


def zip_data_start(entry: int, header: bytes) -> int:
    """Returns the offset of a zip entry's data, given the offset and the first ZIP_HEADER bytes of its header."""
    if not header.startswith(_ZIP_MAGIC):
        raise MalformedFileError("is damaged: an entry is not where its zip directory says")
    return entry + ZIP_HEADER + int(sum(struct.unpack("<HH", header[26:])))


def _read_zip(file: str, size: int, read: ReadRange) -> dict[str, Tensor]:
    with zipfile.ZipFile(_RemoteFile(size, read)) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
        raise MalformedFileError("is a compressed archive, which torch.save never writes")
    if any(not 0 <= entry.header_offset <= size - ZIP_HEADER - entry.file_size for entry in entries.values()):
        raise zipfile.BadZipFile

    def content(name: str) -> bytes:
        entry = entries[name]
        start = zip_data_start(entry.header_offset, read(entry.header_offset, ZIP_HEADER))
        return read(start, max(0, min(entry.file_size, _MAX_PICKLE_BYTES, size - start)))

    if "byteorder" in entries and content("byteorder") != b"little":
        raise MalformedFileError("was written on a big-endian machine")
    tensors = {}
    for name, view in _views(_PickleInterpreter().run(io.BytesIO(content("data.pkl")))).items():
        entry = entries.get(f"data/{view.storage.key}")
        if entry is None or entry.file_size < view.storage.size:
            raise MalformedFileError(f"lacks the data of {brief(name)}")
        tensors[name] = replace(_tensor(file, name, view, 0), zip_entry=entry.header_offset)
    return tensors


def _read_legacy(file: str, size: int, read: ReadRange) -> dict[str, Tensor]:
    """Reads the format from before torch 1.6: five pickles, then each storage preceded by its length."""
    stream, interpreter = io.BytesIO(read(0, min(size, _MAX_PICKLE_BYTES))), _PickleInterpreter()
    if interpreter.run(stream) != _LEGACY_MAGIC:
        raise ValueError
    _protocol, _system, state, keys = (interpreter.run(stream) for _ in range(4))
    position, starts = stream.tell(), {}
    for key in keys:
        if not isinstance(key, str):
            raise TypeError
        starts[key] = position + 8
        position += 8 + interpreter.storages[key].size
    if position > size:
        raise MalformedFileError(f"is truncated: it has {size:,} bytes, and its tensors need {position:,}")
    return {name: _tensor(file, name, view, starts[view.storage.key]) for name, view in _views(state).items()}


def _views(state: Any) -> dict[str, _View]:
    views = {name: view for name, view in state.items() if isinstance(name, str) and isinstance(view, _View)}
    if not views:
        raise MalformedFileError("holds no tensors by name, as a state dict would")
    return views


def _tensor(file: str, name: str, view: _View, start: int) -> Tensor:
    offset = view.offset * DTYPE_BYTES[view.storage.dtype]
    tensor = Tensor(file, view.storage.dtype, view.shape, start + offset).with_strides(view.strides)
    if max(offset + tensor.span, tensor.size) > view.storage.size:
        raise MalformedFileError(f"gives {brief(name)} more elements than it stores")
    return tensor


class _PickleInterpreter:
    """Interprets only the pickle opcodes and globals that a state dict consists of."""

    def __init__(self) -> None:
        self.storages: dict[str, _Storage] = {}
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def run(self, stream: io.BytesIO) -> Any:
        self._stack, self._marks, self._memo = [], [], {}
        for opcode, argument, _ in pickletools.genops(stream):
            if not self._push(opcode.name, argument):
                self._mutate(opcode.name, argument)
        return self._stack.pop()

    def _push(self, opcode: str, argument: Any) -> bool:
        """Runs an opcode that pushes a value. Returns False for any other opcode."""
        value: Any
        match opcode:
            case _ if opcode in _LITERALS or opcode in _CONSTANTS:
                value = _CONSTANTS.get(opcode, argument)
            case "EMPTY_DICT" | "EMPTY_LIST":
                value = {} if opcode == "EMPTY_DICT" else []
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                value = tuple(self._pop(int(opcode[5:] or 0)))
            case "BINGET" | "LONG_BINGET":
                value = self._memo[argument]
            case "GLOBAL" | "STACK_GLOBAL":
                value = _allowed_global((argument or " ".join(self._pop(2))).replace(" ", "."))
            case "REDUCE":
                value = _rebuild(*self._pop(2))
            case "BINPERSID":
                value = self._storage(*self._stack.pop()[1:5])
            case _:
                return False
        self._stack.append(value)
        return True

    def _mutate(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "MARK":
                self._marks.append(len(self._stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = self._stack[-1]
            case "APPEND" | "APPENDS":
                items = self._pop(1 if opcode == "APPEND" else 0)
                self._stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2 if opcode == "SETITEM" else 0)
                # Hashing a nested key can take unbounded time, and a state dict's keys are all strings.
                pairs = zip(items[::2], items[1::2], strict=True)
                self._stack[-1].update((key, value) for key, value in pairs if isinstance(key, str))
            case "BUILD":
                self._stack.pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(opcode)

    def _pop(self, count: int) -> list[Any]:
        """Pops the last `count` values, or all since the last mark if `count` is 0."""
        start = len(self._stack) - count if count else self._marks.pop()
        items = self._stack[start:]
        del self._stack[start:]
        return items

    def _storage(self, kind: str, key: str, _device: str, elements: int) -> _Storage:
        dtype = _STORAGES[kind.removeprefix("torch.").removesuffix("Storage")]
        if not isinstance(key, str) or not parse_shape([elements]):
            raise TypeError
        return self.storages.setdefault(key, _Storage(key, dtype, elements * DTYPE_BYTES[dtype]))


def _allowed_global(name: str) -> str:
    functions = ("collections.OrderedDict", "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_parameter")
    if name not in functions and name not in (f"torch.{kind}Storage" for kind in _STORAGES):
        raise MalformedFileError(f"holds more than plain weights: loading it would run {brief(name)}")
    return name


def _rebuild(function: Any, arguments: Any) -> Any:
    if function == "collections.OrderedDict":
        return {}
    if function == "torch._utils._rebuild_parameter":
        return arguments[0]
    storage, offset, shape, strides = arguments[0], arguments[1], parse_shape(arguments[2]), parse_shape(arguments[3])
    if function != "torch._utils._rebuild_tensor_v2" or not isinstance(storage, _Storage) or not parse_shape([offset]):
        raise TypeError
    if shape is None or strides is None or len(shape) != len(strides):
        raise TypeError
    return _View(storage, offset, shape, strides)


class _RemoteFile(io.RawIOBase):
    """A file over ranged reads, with just enough methods for zipfile to list an archive."""

    def __init__(self, size: int, read: ReadRange) -> None:
        self._size, self._read, self._position = size, read, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._position)
        size = left if size < 0 else min(size, left)
        if size > _MAX_PICKLE_BYTES:
            raise zipfile.BadZipFile
        self._position += size
        return self._read(self._position - size, size)
