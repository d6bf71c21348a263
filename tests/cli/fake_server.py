# SPDX-License-Identifier: Apache-2.0
"""Offers files under any names through the C API, as a server that `pull` must not trust.

Usage: fake_server.py LIBRARY PLAN, where PLAN is JSON with `files` (names to paths), `about`, and
perhaps a `refusal` that it gives once a pull has begun.
"""

import ctypes
import json
import signal
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

FILE, EREMOTE = 2, -25
lib = ctypes.CDLL(sys.argv[1])
lib.trl_node_address.restype = lib.trl_last_error.restype = c_char_p
Check = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t)


class Shard(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("kind", c_uint32),
        ("name", c_char_p),
        ("name_size", c_size_t),
        ("of_tensors", c_uint64 * 5),
        ("size", c_uint64),
        ("region", c_uint64),
        ("offset", c_uint64),
    )


class Offer(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("flags", c_uint32),
        ("name", c_char_p),
        ("version", c_uint64),
        ("manifest", c_void_p),
        ("regions", c_void_p),
        ("region_count", c_size_t),
        ("about", c_char_p),
        ("about_size", c_size_t),
        ("check", Check),
        ("user", c_void_p),
    )


def make(function, *args):
    handle = c_void_p()
    assert function(*args, byref(handle)) == 0, lib.trl_last_error()
    return handle


def main():
    plan, checks = json.loads(sys.argv[2]), []
    files = {name.encode(): Path(path).read_bytes() for name, path in plan["files"].items()}
    node = make(lib.trl_node_open, None)
    shards, regions = (Shard * len(files))(), (c_void_p * len(files))()
    for i, (name, data) in enumerate(files.items()):
        shards[i] = Shard(ctypes.sizeof(Shard), FILE, name, len(name), size=len(data), region=i)
        regions[i] = make(lib.trl_region_register, node, data, c_uint64(len(data)), None)

    @Check
    def check(_, why, capacity):
        checks.append(capacity)
        if len(checks) == 1 or not plan["refusal"]:
            return 0
        ctypes.memmove(why, plan["refusal"].encode() + b"\0", len(plan["refusal"]) + 1)
        return EREMOTE

    about = json.dumps(plan["about"]).encode()
    offer = Offer(ctypes.sizeof(Offer), about=about, about_size=len(about), check=check)
    offer.manifest = make(lib.trl_manifest_create, shards, c_size_t(len(files)))
    offer.regions, offer.region_count = ctypes.addressof(regions), len(files)
    models = make(lib.trl_models_open, node)
    assert lib.trl_model_publish(models, byref(offer)) == 0, lib.trl_last_error()
    print(lib.trl_node_address(node).decode(), flush=True)
    signal.sigwait([signal.SIGTERM])
    lib.trl_models_close(models)
    lib.trl_node_close(node)


signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
main()
