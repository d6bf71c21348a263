# SPDX-License-Identifier: Apache-2.0
"""Runs the command, and makes models."""

import json
import os
import re
import socket
import struct
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

ROOT = Path(__file__).resolve().parents[2]
BIN = os.path.abspath(os.environ.get("TRL_PROGRAM", ROOT / "build" / "tensorrail"))
INDEX = "model.safetensors.index.json"
MIB = 1 << 20
PATIENCE = 120  # seconds; only a hang reaches it


def run(*args, status=0, prefix=(), **kwargs):
    done = subprocess.run(
        [*prefix, BIN, *args], capture_output=True, text=True, timeout=PATIENCE, **kwargs
    )
    assert done.returncode == status, done.stderr
    return done


def refused(*args, status=1, **kwargs):
    """The message of a command that must fail, and print no result."""
    done = run(*args, status=status, **kwargs)
    assert done.stdout == ""
    assert "Sanitizer" not in done.stderr
    return done.stderr


def pull(address, *args):
    return json.loads(run("pull", address, "--json", *args).stdout)


def compiled(source, folder):
    """A shared library, from a C file beside this one."""
    library = folder / Path(source).with_suffix(".so")
    flags = ["-D_GNU_SOURCE", "-shared", "-fPIC", "-I", ROOT / "include"]
    command = ["cc", *flags, Path(__file__).with_name(source), "-ldl", "-o", library]
    subprocess.run(command, check=True)
    return library


def preloading(*libraries):
    """An environment that loads these first, after the sanitizer that the command may need."""
    linked = subprocess.check_output(["ldd", BIN], text=True)
    first = re.findall(r"=> (\S*libasan\S*)", linked) + [str(path) for path in libraries]
    return os.environ | {"LD_PRELOAD": " ".join(first), "ASAN_OPTIONS": "detect_leaks=0"}


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def proc_number(pid, file, key):
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key + ":"))


def signal_taken(process, number):
    """Sends a signal, and waits until it is no longer pending."""
    process.send_signal(number)
    status = Path(f"/proc/{process.pid}/status")
    until(lambda: process.poll() is not None or re.search(r"ShdPnd:\s0+\n", status.read_text()))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def in_namespace(script):
    """A command prefix that runs a shell script, with the command as "$@", in private mounts."""
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    trial = subprocess.run([*prefix, "mount -t tmpfs none /tmp"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"no mount namespace: {trial.stderr.strip()}")
    return [*prefix, script, "sh"]


def raw(header, data=b""):
    """A file's bytes, from a header that may be JSON text or a value."""
    if not isinstance(header, str | bytes):
        header = json.dumps(header)
    if isinstance(header, str):
        header = header.encode()
    return struct.pack("<Q", len(header)) + header + data


def entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def contents(path):
    """Every tensor's dtype, shape and bytes, as the safetensors library reads them."""
    tensors = safetensors.deserialize(Path(path).read_bytes())
    return {name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in tensors}


def metadata(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()


def layers(first, count, rows=64):
    rng = np.random.default_rng(first)
    tensors = {}
    for i in range(first, first + count):
        tensors[f"layers.{i}.weight"] = rng.random((rows, 257), dtype=np.float32)
        tensors[f"layers.{i}.bias"] = rng.random(33).astype(np.float16)
        tensors[f"layers.{i}.mask"] = rng.integers(0, 255, 7, dtype=np.uint8)
    return tensors


def write_index(folder, weight_map):
    about = {"total_size": 1, "total_parameters": 2, "note": ["kept"]}
    (folder / INDEX).write_text(json.dumps({"metadata": about, "weight_map": weight_map}, indent=2))


def write_shards(folder, names=None):
    names = names or [f"model-{i:05}-of-00003.safetensors" for i in (1, 2, 3)]
    weight_map = {}
    for i, name in enumerate(names):
        tensors = layers(2 * i, 2)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / name, {"format": "pt", f"shard{i}": "yes"})
        weight_map |= dict.fromkeys(tensors, name)
    write_index(folder, weight_map)
    return folder


def write_large(folder, seed=1, shards=4):
    """Shards of 3 MiB, each with one tensor, and a config."""
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(seed)
    for i in range(shards):
        save_file({f"w{i}": rng.integers(0, 256, 3 * MIB, np.uint8)}, folder / f"{i}.safetensors")
    write_index(folder, {f"w{i}": f"{i}.safetensors" for i in range(shards)})
    (folder / "config.json").write_text("{}" if shards == 4 else "[]")
    return folder


def flip(path, offset):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def write_sparse(path, size):
    """A model of one large tensor, which takes no room on the disk."""
    head = raw({"big": entry("U8", [size], 0, size)})
    path.write_bytes(head)
    os.truncate(path, len(head) + size)
    return path


def tree(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
