# SPDX-License-Identifier: Apache-2.0
"""`serve` takes what the safetensors library takes, and says what is wrong with anything else."""

import gzip
import io
import os
import pickle
import random
import struct
import zipfile

import numpy as np
import pytest
import safetensors
from harness import contents, entry, metadata, pull, raw, refused
from safetensors.numpy import save, save_file

BYTE = '{"dtype":"U8","shape":[1],"data_offsets":[0,1]}'
NAMES = ["", "a\0b", "a\0c", 'q"\\/', "\n\t\x1b[2J", "\u6a21\u578b", "\U0001f680", "*[", "x" * 9999]
BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0",
    16: "I16 U16 F16 BF16",
    32: "I32 U32 F32",
    64: "C64 F64 I64 U64",
}


def every_dtype():
    header, end = {}, 0
    for bits, dtypes in BITS.items():
        for dtype in dtypes.split():
            header[dtype] = entry(dtype, [3, 4], end, end := end + 12 * bits // 8)
    return raw(header, random.Random(0).randbytes(end))


def one(fields, size=1):
    return raw('{"a":{' + fields + "}}", b"x" * size)


GOOD = {
    "every dtype": every_dtype(),
    "no tensors": raw("{}"),
    "only metadata": raw({"__metadata__": {"a": "b"}}),
    "zero rank and size": save({"s": np.array(1.5), "e": np.zeros((0, 3)), "f": np.zeros(0)}),
    "odd names": save({n: np.arange(3) + len(n) for n in NAMES}, dict.fromkeys(NAMES, "\0")),
    "escaped names": raw({n: entry("U8", [1], i, i + 1) for i, n in enumerate(NAMES)}, b"x" * 9),
    "escaped fields": one(r'"\u0064type":"U\u0038","shape":[1],"data_offsets":[0,1]'),
    "repeated name": raw(
        '{"a":{"dtype":"I8","shape":[9],"data_offsets":[5,7]},"\\u0061":' + BYTE + "}", b"x"
    ),
    "repeated metadata key": raw('{"__metadata__":{"k":"1","k":"2"},"a":' + BYTE + "}", b"x"),
    "null metadata": raw('{"a":' + BYTE + ',"__metadata__":null}', b"x"),
    "extra fields": one(BYTE[1:-1] + ',"x":{"\\u0000":[1e9,-1,null,' + "9" * 30 + ']},"x":true'),
    "huge empty shape": raw({"a": entry("F32", [0, 2**64 - 1, 2**63], 0, 0)}),
    "padding": raw(' \n{ "a" :\t' + BYTE.replace(",", " ,\r\n") + "}" + " " * 1001, b"x"),
    "fields as a list": raw({"a": ["U8", [1], [0, 1]]}, b"x"),
    "dtype as an object": raw({"a": entry({"U8": None}, [1], 0, 1)}, b"x"),
    "out of order": raw({"a": entry("F32", [1], 1, 5), "b": entry("U8", [1], 0, 1)}, b"12345"),
    "length like a pickle": raw("{}".ljust(0x0280)),
}


@pytest.mark.parametrize("case", GOOD)
def test_served_whole(serve, tmp_path, out, case):
    source = tmp_path / "source.safetensors"
    source.write_bytes(GOOD[case])
    summary = pull(serve(source).address, "-o", out / "copy")
    assert (out / "copy").read_bytes() == GOOD[case]
    assert summary["tensors"] == len(contents(source))


@pytest.mark.parametrize("case", [case for case in GOOD if safetensors.deserialize(GOOD[case])])
def test_a_rewritten_header_keeps_everything(serve, tmp_path, out, case):
    """The header gains one tensor, which the pull leaves out."""
    source = tmp_path / "source.safetensors"
    source.write_bytes(GOOD[case])
    expected = contents(source), metadata(source)
    end = 8 + struct.unpack_from("<Q", GOOD[case])[0]
    header = (
        GOOD[case][8:end].rstrip()[:-1] + b',"~":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}}'
    )
    source.write_bytes(raw(header, GOOD[case][end:]))
    globs = ["--only", "[!~]*"] + ["--only", ""] * ("" in expected[0])
    pull(serve(source).address, "-o", out / "copy", *globs)
    assert (contents(out / "copy"), metadata(out / "copy")) == expected


@pytest.mark.parametrize(
    "data",
    [
        raw({"a": entry("F3_E1M1", [8], 0, 3), "b": entry("F8_E4M3FNUZ", [1], 3, 4)}, b"1234"),
        raw('{"__metadata__":{"k":"v"},"__metadata__":' + BYTE + "}", b"x"),
    ],
    ids=["newer dtypes", "a tensor called __metadata__"],
)
def test_what_the_library_may_write_but_not_open(serve, tmp_path, out, data):
    (tmp_path / "source").write_bytes(data)
    pull(serve(tmp_path / "source").address, "-o", out / "copy")
    assert (out / "copy").read_bytes() == data


def test_very_many_tensors(serve, tmp_path, out):
    count = 200_000
    data = random.Random(0).randbytes(count)
    header = {f"t.{i}": entry("U8", [1], i, i + 1) for i in range(count)}
    (tmp_path / "source").write_bytes(raw(header, data))
    summary = pull(serve(tmp_path / "source").address, "-o", out / "copy", "--only", "*[05]")
    assert summary["tensors"] == summary["bytes"] == count // 5
    expected = {f"t.{i}": ("U8", [1], data[i : i + 1]) for i in range(0, count, 5)}
    assert contents(out / "copy") == expected


def test_the_header_limit(serve, tmp_path):
    source = tmp_path / "source"
    source.write_bytes(raw(b"{}".ljust(100_000_001)))
    assert "limit is 100000000" in refused("serve", source)
    source.write_bytes(raw(b"{}".ljust(100_000_000)))
    assert pull(serve(source).address)["tensors"] == 0
    source.unlink()


def written(write):
    stream = io.BytesIO()
    write(stream)
    return stream.getvalue()


def checkpoint(stream):
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))


WHOLE = save({"a": np.arange(100)})
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
BAD = {
    "empty": (b"", "is empty"),
    "short": (WHOLE[:5], "too short"),
    "cut in the header": (WHOLE[:30], "truncated"),
    "cut in the data": (WHOLE[:-1], "truncated"),
    "trailing bytes": (WHOLE + b"\n", "1 extra bytes"),
    "zeros": (bytes(4096), "not a safetensors file"),
    "broken JSON": (raw('{"a":' + BYTE + ",}", b"x"), "at byte 53"),
    "NUL padding": (raw("{}\0\0"), "nothing more"),
    "not UTF-8": (raw(b'{"\xff":' + BYTE.encode() + b"}", b"x"), "0xff"),
    "half a surrogate": (raw('{"\\ud800":' + BYTE + "}", b"x"), "Unicode"),
    "deep nesting": (one('"x":' + "[" * 100_000), "nested"),
    "no dtype": (one('"shape":[1],"data_offsets":[0,1]'), "no dtype"),
    "field twice": (one(BYTE[1:-1] + ',"shape":[1]'), "shape twice"),
    "bad dtype": (raw({"a": entry("float32", [1], 0, 4)}, b"1234"), 'dtype "float32"'),
    "negative shape": (raw({"a": entry("U8", [-1], 0, 1)}, b"x"), "whole number"),
    "fractional shape": (raw({"a": entry("U8", [1.0], 0, 1)}, b"x"), "whole number"),
    "shape of 2^64": (raw({"a": entry("U8", [0, 2**64], 0, 0)}), "whole number"),
    "overflow": (raw({"a": entry("U8", [2**63, 4, 0], 0, 0)}), "too many elements"),
    "wrong size": (raw({"a": entry("F32", [2], 0, 4)}, b"1234"), "needs 8 bytes"),
    "half a byte": (raw({"a": entry("F4", [3], 0, 2)}, b"12"), "whole number of bytes"),
    "gap": (raw({"a": entry("U8", [1], 1, 2)}, b"12"), "gap"),
    "backwards": (raw({"a": entry("U8", [1], 1, 0)}, b"1"), "backwards"),
    "overlap": (raw({"a": entry("U8", [2], 0, 2), "b": entry("U8", [1], 1, 2)}, b"12"), "overlaps"),
    "numeric metadata": (raw({"__metadata__": {"step": 7}}), '"step"'),
    "metadata twice": (raw('{"__metadata__":{},"__metadata__":{}}'), "twice"),
    "LFS pointer": (POINTER, "git lfs pull"),
    "checkpoint": (written(checkpoint), "PyTorch"),
    "pickle": (pickle.dumps({"a": 1}), "pickle"),
    "GGUF": (b"GGUF\3\0\0\0" + bytes(99), "GGUF"),
    "HDF5": (b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5"),
    "ONNX": (b"\x08\x07\x12\x07pytorch\x1a\x032.1" + bytes(99), "ONNX"),
    "npy": (written(lambda stream: np.save(stream, np.arange(9))), "NumPy"),
    "gzip": (gzip.compress(WHOLE), "unpack"),
    "JSON": (b'{"architectures": ["BertModel"]}', "JSON text"),
    "HTML": (b"\n<!DOCTYPE html><html>Sign in</html>", "HTML"),
}


@pytest.mark.parametrize("case", BAD)
def test_refused_with_the_cause(tmp_path, case):
    data, words = BAD[case]
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(data)
    (tmp_path / "bad.safetensors").write_bytes(data)
    message = refused("serve", "bad.safetensors", cwd=tmp_path)
    assert "bad.safetensors" in message
    assert words in message


def test_what_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("gone")
    assert "No such file" in refused("serve", tmp_path / "absent")
    assert "not a regular file" in refused("serve", tmp_path / "pipe")
    assert "link to a file that is missing" in refused("serve", tmp_path / "link")


def test_names_cannot_drive_the_terminal(tmp_path):
    path = tmp_path / "\x1b[2J"
    path.write_bytes(raw('{"\x9b2J":' + BYTE + "}"))
    assert refused("serve", path).rstrip("\n").isprintable()


def test_a_glob_counts_characters(serve, tmp_path):
    save_file({name: np.arange(1) for name in NAMES}, tmp_path / "source")
    address = serve(tmp_path / "source").address
    for glob, count in [("a?[bc]", 2), ("\u6a21?", 1), ("*[", 1)]:
        assert pull(address, "--only", glob)["tensors"] == count
