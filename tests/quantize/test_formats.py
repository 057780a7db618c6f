"""Headers and pickles are untrusted: any bytes give either tensors inside the file or a clear error."""

import io
import json
import pickle
import zipfile

import pytest
import safetensors
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save

from quantize.formats.safetensors_header import read_header, write_header
from quantize.formats.tensors import MalformedFileError
from quantize.formats.torch_pickle import read_torch_file

TENSORS = {"a": torch.ones(2, 3), "b.weight": torch.ones(4, dtype=torch.bfloat16), "empty": torch.ones(0, 2)}
SAFETENSORS = save(TENSORS)


def pickled(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def parse(reader, data, first=2**16):
    def read(offset, size):
        assert 0 <= offset <= offset + size <= len(data)
        return data[offset : offset + size]

    return reader("file", len(data), data[:first], read)


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def with_pickle(program):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", program)
    return buffer.getvalue()


def entry(dtype="U8", shape=(1,), offsets=(0, 1)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def parsed_or_none(reader, data):
    try:
        tensors = parse(reader, data)
    except MalformedFileError as error:
        assert str(error).isprintable() and len(str(error)) < 500
        return None
    assert all(0 <= tensor.position[1] <= len(data) - tensor.span for tensor in tensors.values())
    return tensors


@st.composite
def damaged(draw, data):
    changed = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        place = draw(st.integers(0, len(data) - 1))
        changed[place : place + draw(st.sampled_from([1, 1, 1, 0, 4]))] = draw(st.binary(min_size=1, max_size=1))
    return bytes(changed)


@pytest.mark.parametrize("first", [10, 2**16])
def test_it_reads_what_the_library_writes(first):
    tensors = parse(read_header, SAFETENSORS, first)
    assert {name: SAFETENSORS[t.offset : t.offset + t.size] for name, t in tensors.items()} == {
        name: bytes(view["data"]) for name, view in safetensors.deserialize(SAFETENSORS)
    }


def test_the_library_reads_what_it_writes():
    header = write_header([("né", "I64", (1,)), ("b", "BF16", (1, 2))])
    assert len(header) % 8 == 0
    found = dict(safetensors.deserialize(header + b"12345678abcd"))
    assert (bytes(found["né"]["data"]), found["b"]["shape"]) == (b"12345678", [1, 2])


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "truncated: it has only 0 bytes"),
        (b"<!DOCTYPE html><html>", "not a safetensors file"),
        (b"\xff" * 8 + b"{}", "not a safetensors file"),
        (SAFETENSORS[:40], "header alone"),
        (SAFETENSORS[:-1], "truncated"),
        (SAFETENSORS + b"x", "1 bytes after its last tensor"),
        (with_header(b'{"a":' * 100_000), "not JSON"),
        (with_header(b'{"a":' + b"9" * 10_000 + b"}"), "not JSON"),
        (with_header(b'{"a":{},"a":{}}'), "lists a twice"),
        (with_header({"a": entry(shape=[-1])}, b"x"), "no valid shape"),
        (with_header({"a": entry(shape=[True])}, b"x"), "no valid shape"),
        (with_header({"a\x1b[2J": entry(dtype="Q4_K")}, b"x"), r"stores 'a\\x1b\[2J' as Q4_K"),
        (with_header({"a": entry(shape=[2**40, 2**40])}, b"x"), "gives a 1 bytes"),
        (with_header({"a": entry(), "b": entry()}, b"x"), "an overlap"),
        (with_header({"a": entry(offsets=[1, 2])}, b"xy"), "a gap before a"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_has_its_reason(data, reason):
    with pytest.raises(MalformedFileError, match=reason):
        parse(read_header, data)


@settings(max_examples=600)
@given(damaged(SAFETENSORS))
def test_fuzzed_bytes_are_judged_as_the_library_judges_them(data):
    ours = parsed_or_none(read_header, data)
    try:
        theirs = {name: tuple(view["shape"]) for name, view in safetensors.deserialize(data)}
    except safetensors.SafetensorError:
        theirs = None
    assert (ours and {name: tensor.shape for name, tensor in ours.items()}) == theirs


_ANY = st.recursive(st.none() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=4)
_COUNTS = st.lists(st.integers(-1, 4), max_size=3) | _ANY
_ENTRY = st.builds(entry, st.sampled_from(["U8", "F32"]) | _ANY, _COUNTS, _COUNTS) | _ANY


@settings(max_examples=200)
@given(st.dictionaries(st.text(max_size=3), _ENTRY, max_size=3), st.binary(max_size=4))
def test_fuzzed_structures(header, data):
    tensors = parsed_or_none(read_header, with_header(header, data))
    assert tensors is None or sum(tensor.size for tensor in tensors.values()) == len(data)


@pytest.mark.parametrize("zipped", [True, False])
@settings(max_examples=400)
@given(data=st.data())
def test_fuzzed_pickles(zipped, data):
    original = pickled(TENSORS, _use_new_zipfile_serialization=zipped)
    tensors = parsed_or_none(read_torch_file, data.draw(damaged(original)))
    assert tensors is None or 0 < len(tensors) <= len(TENSORS)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_would_run_code_is_refused_and_runs_nothing(zipped, tmp_path):
    class Makes:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    with pytest.raises(MalformedFileError, match=r"would run _?io\.open"):
        parse(read_torch_file, pickled(TENSORS | {"x": Makes()}, _use_new_zipfile_serialization=zipped))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_truncated_pickle_says_so(zipped):
    with pytest.raises(MalformedFileError, match="truncated"):
        parse(read_torch_file, pickled(TENSORS, _use_new_zipfile_serialization=zipped)[:-9])


@pytest.mark.parametrize(
    "program",
    [
        # A key whose hash takes 2^200 steps; a key nested too deeply for the C stack; a memo of 32 GB.
        b"\x80\x02})" + b"q\x00h\x00\x86" * 200 + b"Ns.",
        b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.",
        b"\x80\x02}r\xff\xff\xff\xff.",
        pickle.dumps({"step": 1}),
    ],
    ids=["doubling", "deep", "memo", "no tensors"],
)
def test_costly_pickles_are_refused_cheaply(program):
    with pytest.raises(MalformedFileError, match="holds no tensors"):
        parse(read_torch_file, with_pickle(program))


def test_a_tensor_cannot_be_larger_than_what_is_stored():
    with pytest.raises(MalformedFileError, match="more elements than it stores"):
        parse(read_torch_file, pickled({"a": torch.ones(1).expand(2**20, 2**20)}))
