# SPDX-License-Identifier: Apache-2.0
"""Serves one file, as docs/cli.md describes, under a manifest that the test has altered.

Usage: fake_server.py LIBRARY FILE CHANGES, where CHANGES is JSON for the manifest, its one file or
that file's last piece.
"""

import ctypes
import json
import signal
import sys
from ctypes import byref, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

lib = ctypes.CDLL(sys.argv[1])
lib.trl_node_address.restype = lib.trl_last_error.restype = lib.trl_parcel_body.restype = c_char_p
lib.trl_call_request.restype = c_void_p
Handler = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)


def struct(*members):
    """A struct of the C API, from the types and values of its members after the size and flags."""

    class Struct(ctypes.Structure):
        _fields_ = [("size", c_uint32), ("flags", c_uint32)] + [
            (f"member{i}", type(member)) for i, member in enumerate(members)
        ]

    return byref(Struct(ctypes.sizeof(Struct), 0, *members))


def make(function, *args):
    handle = c_void_p()
    assert function(*args, byref(handle)) == 0, lib.trl_last_error()
    return handle


def piece(node, data):
    """It lies 3 bytes into its grant."""
    region = make(lib.trl_region_register, node, data, c_uint64(len(data)), None)
    ticket = ctypes.create_string_buffer(128)
    size = lib.trl_grant_ticket(make(lib.trl_grant_create, region, None), ticket, c_uint64(128))
    return {"ticket": ticket.raw[:size].hex(), "offset": 3, "size": len(data) - 3}


def main():
    data, changes = Path(sys.argv[2]).read_bytes(), json.loads(sys.argv[3])
    node = make(lib.trl_node_open, None)
    stretches = [b"pad" + part for part in (data[:5], data[5:100_001], data[100_001:])]
    pieces = [piece(node, stretch) for stretch in stretches]
    pieces[-1] |= changes
    file = {"name": "a.safetensors", "kind": "safetensors", "pieces": pieces} | changes
    answers = {
        "manifest": {"version": 1, "folder": True, "files": [file]} | changes,
        "confirm": {"unchanged": True} | changes,
    }

    @Handler
    def answer(_, call):
        request = c_void_p(lib.trl_call_request(c_void_p(call)))
        ask = json.loads(lib.trl_parcel_body(request, byref(c_size_t())))["ask"]
        body = json.dumps(answers[ask]).encode()
        payload = struct(c_char_p(body), c_size_t(len(body)), c_void_p(), c_size_t())
        lib.trl_call_reply(c_void_p(call), payload, None, None)

    rpc = make(lib.trl_rpc_open, node, None)
    method = struct(c_char_p(b"tensorrail.model"), answer, c_void_p(), c_void_p(), c_void_p())
    assert lib.trl_rpc_serve(rpc, method) == lib.trl_rpc_start(rpc) == 0, lib.trl_last_error()
    print(lib.trl_node_address(node).decode(), flush=True)
    signal.sigwait([signal.SIGTERM])
    lib.trl_rpc_close(rpc)
    lib.trl_node_close(node)


signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
main()
