# SPDX-License-Identifier: Apache-2.0
"""`bench` moves and counts what it says. Nothing here depends on a speed."""

import json
import signal

import pytest
from harness import PATIENCE, pull, refused, run
from relay import flip_every, relay

OPS = ["write", "read", "send", "pingpong", "rpc", "rendezvous"]


def bench(*args):
    output = run("bench", "--json", "--seconds", "0.02", *args).stdout
    return [json.loads(line) for line in output.splitlines()]


def check(line, op, size, blocks=1):
    assert (line["op"], line["size"], line["blocks"]) == (op, size, blocks)
    assert line["ops"] > 0
    assert line["ops_per_s"] == pytest.approx(line["ops"] / line["seconds"])
    assert line["cpu_seconds"] > 0
    assert line["gbytes_per_s"] == pytest.approx(line["ops_per_s"] * size * blocks / 1e9)
    assert sum(line["rails"].values()) == line["ops"] * size * blocks


@pytest.mark.parametrize("rail", ["shm", "tcp"])
@pytest.mark.parametrize("size", [8, 1_000_003])
@pytest.mark.parametrize("op", OPS)
def test_every_op(op, size, rail):
    (line,) = bench("--op", op, "--size", str(size), "--rails", rail)
    check(line, op, size)
    assert list(line["rails"]) == [rail]
    if op == "pingpong":
        assert 0 < line["latency_us_p50"] <= line["latency_us_p99"]
        assert line["latency_us_mean"] == pytest.approx(1e6 / line["ops_per_s"])


@pytest.mark.parametrize("depth", [1, 5000])
def test_a_call_is_a_whole_round_trip(depth):
    (line,) = bench("--op", "rpc", "--size", "0", *(["--depth", str(depth)] * (depth > 1)))
    assert line["depth"] == depth
    assert 0 < line["latency_us_p50"] <= line["latency_us_p99"]
    assert 0 < line["latency_us_mean"] <= depth * 1e6 / line["ops_per_s"]


@pytest.mark.parametrize("op", ["rpc", "rendezvous"])
def test_a_service_sweeps_into_device_memory(op):
    lines = bench("--op", op, "--device", "emulated", "--seconds", "0.001")
    assert len(lines) == 9
    for line in lines:
        check(line, op, line["size"])


@pytest.mark.parametrize("op", OPS)
def test_empty_ops(op):
    check(*bench("--op", op, "--size", "0"), op, 0)


@pytest.mark.parametrize("op", ["write", "read"])
@pytest.mark.parametrize(("device", "peer"), [("cpu", "cpu"), ("emulated", "cpu")])
def test_blocks(op, device, peer):
    args = ["--size", "1001", "--blocks", "1K", "--device", device, "--peer-device", peer]
    (line,) = bench("--op", op, "--memory", "plain", "--depth", "3", *args)
    check(line, op, 1001, 1024)
    assert (line["device"], line["peer_device"], line["depth"]) == (device, peer, 3)
    assert line["memory"] == ("plain" if device == "cpu" else "pool")
    assert line["peer_memory"] == "plain"


@pytest.mark.parametrize("op", OPS)
def test_with_checksums(op):
    (line,) = bench("--op", op, "--size", "100K", "--verify")
    check(line, op, 102400)
    assert line["verified"]


@pytest.mark.parametrize("op", ["read", "pingpong", "rpc", "rendezvous"])
def test_damaged_bytes_give_no_figure(listen, op):
    listener = listen("bench", "--listen", "127.0.0.1:0", "--rails", "tcp")
    with relay(listener.address, flip_every(200_003)) as address:
        args = "bench", address, "--op", op, "--size", "4M", "--seconds", "0.001"
        assert "wrong data" in refused(*args)
        assert "checksum" in refused(*args, "--verify")


def test_staging_is_reported():
    (line,) = bench("--size", "1M", "--device", "emulated", "--rails", "tcp")
    assert line["peer_device"] == "emulated"
    assert line["staged_bytes"] > 0
    assert line["staged_reason"]


def test_sweep_as_a_table():
    lines = run("bench", "--seconds", "0.001").stdout.splitlines()
    assert "pool memory" in lines[0]
    assert lines[2].split()[:2] == ["8", "B"]
    assert lines[-1].split()[:2] == ["64", "MiB"]


@pytest.mark.parametrize("op", ["send", "rpc", "rendezvous"])
def test_a_listener_outlives_its_clients(listen, spawn, op):
    address = listen("bench", "--listen", "127.0.0.1:0").address
    victim = spawn("bench", address, "--op", op, "--seconds", "0.05", "--json")
    assert victim.stdout.readline()
    victim.kill()
    assert "cuda:99" in refused("bench", address, "--size", "8", "--peer-device", "cuda:99")
    assert "tensorrail bench" in refused("pull", address)
    check(*bench(address, "--op", op, "--size", "4K"), op, 4096)


def test_a_model_server_is_not_a_listener(serve, model):
    address = serve(model).address
    assert "tensorrail serve" in refused("bench", address)
    assert pull(address)["tensors"] == 18


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_second_process_ends_with_the_first(spawn, number):
    process = spawn("bench", "--seconds", "0.2", "--json")
    assert process.stdout.readline()
    process.send_signal(number)
    process.communicate(timeout=PATIENCE)  # which waits for the stderr that they share
    assert process.returncode == -number
