# SPDX-License-Identifier: Apache-2.0
"""Serves one file, as docs/cli.md describes, under a manifest that the test has altered.

Usage: fake_server.py LIBRARY FILE CHANGES, where CHANGES is JSON for the manifest or its one file.
"""

import ctypes
import json
import signal
import sys
from ctypes import byref, c_int64, c_uint64, c_void_p
from pathlib import Path

lib = ctypes.CDLL(sys.argv[1])
lib.trl_node_address.restype = lib.trl_last_error.restype = ctypes.c_char_p


def make(function, *args):
    handle = c_void_p()
    assert function(*args, byref(handle)) == 0, lib.trl_last_error()
    return handle


def transfer(function, channel, buffer, size):
    op = make(function, channel, c_uint64(0), None, buffer, c_uint64(size), None)
    return lib.trl_op_finish(op, None) == 0


def main():
    data, changes = Path(sys.argv[2]).read_bytes(), json.loads(sys.argv[3])
    node = make(lib.trl_node_open, None)
    region = make(lib.trl_region_register, node, data, c_uint64(len(data)), None)
    ticket = ctypes.create_string_buffer(128)
    size = lib.trl_grant_ticket(make(lib.trl_grant_create, region, None), ticket, c_uint64(128))
    file = {"name": "a.safetensors", "kind": "safetensors", "size": len(data)}
    file |= {"ticket": ticket.raw[:size].hex()} | changes
    answers = {
        "manifest": {"version": 1, "folder": True, "files": [file]} | changes,
        "confirm": {"unchanged": True} | changes,
    }
    print(lib.trl_node_address(node).decode(), flush=True)
    peer = make(lib.trl_accept, node, c_int64(60 * 10**9))
    channel = make(lib.trl_channel_open, peer, c_uint64(0))
    while transfer(lib.trl_recv, channel, request := ctypes.create_string_buffer(1025), 1024):
        answer = json.dumps(answers[json.loads(request.value)["ask"]]).encode()
        transfer(lib.trl_send, channel, answer, len(answer))
    lib.trl_node_close(node)


signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it ends when its one client leaves
main()
