# SPDX-License-Identifier: Apache-2.0
"""Pullers that share serve each other, and none depends on another's health or honesty."""

import json
import os
import signal
from contextlib import ExitStack

import pytest
from harness import MIB, PATIENCE, contents, flip, free_port, pull, refused, tree
from relay import relay


@pytest.fixture
def relayed():
    with ExitStack() as stack:
        yield lambda address, damage: stack.enter_context(relay(address, damage))


@pytest.fixture
def seed(held, out):
    """Starts a puller that has the whole model, and has yet to leave."""
    return lambda address, *args: held(address, "--share", "-o", out / "seed", *args)


@pytest.mark.parametrize("rail", ["shm", "tcp"])
def test_a_puller_serves_the_next(serve, seed, large, out, rail):
    address = serve(large).address
    first = seed(address, "--rails", rail)
    summary = pull(address, "--share", "-o", out / "next", "--rails", rail)
    assert summary["shared_bytes"] == summary["bytes"]
    assert list(summary["rails"]) == [rail]
    assert pull(address)["shared_bytes"] == 0
    first.release()
    assert first.wait(PATIENCE) == 0
    assert tree(out / "seed") == tree(out / "next") == tree(large)


def test_the_source_sends_the_model_once(serve, spawn, seed, relayed, large, out):
    sent = []
    address = relayed(serve(large, "--rails=tcp").address, lambda b, _: sent.append(len(b)) or b)
    seed(address)
    pullers = [spawn("pull", address, "--share", "-o", out / str(i)) for i in range(6)]
    for i, puller in enumerate(pullers):
        assert puller.wait(PATIENCE) == 0, puller.stderr.read()
        assert tree(out / str(i)) == tree(large)
    assert 12 * MIB < sum(sent) < 24 * MIB


def test_pullers_that_start_together(serve, spawn, large, out):
    address = serve(large).address
    places = [["-o", out / "0"], ["-o", out / "1"], [], ["--device=emulated"]]
    for puller in [spawn("pull", address, "--share", "--json", *place) for place in places]:
        output, errors = puller.communicate(timeout=PATIENCE)
        assert (errors, json.loads(output)["rejected_bytes"]) == ("", 0)
    assert tree(out / "0") == tree(out / "1") == tree(large)


def test_pullers_that_want_different_tensors(serve, seed, large, out):
    address = serve(large).address
    seed(address, "--only", "w[01]")
    pull(address, "--share", "--only", "w[23]", "-o", out / "other.safetensors")
    expected = contents(large / "2.safetensors") | contents(large / "3.safetensors")
    assert contents(out / "other.safetensors") == expected
    assert pull(address, "--share", "--only", "w[01]")["shared_bytes"] > 0


@pytest.mark.parametrize("fate", ["dies", "stalls", "is interrupted", "leaves"])
def test_a_puller_that_fails_the_next_in_mid_pull(serve, seed, relayed, large, out, fate):
    """The relay passes a third of the model from the first puller, and then no more."""
    passed, port = [], free_port()
    act = {
        "dies": lambda: first.kill(),
        "stalls": lambda: first.send_signal(signal.SIGSTOP),
        "is interrupted": lambda: (first.terminate(), first.release()),
        "leaves": lambda: first.release(),
    }

    def ration(data, _):
        passed.append(len(data))
        if sum(passed) < 4 * MIB:
            return data
        act.pop(fate, lambda: None)()
        act.clear()
        return b""

    address, way = serve(large, "--rails=tcp").address, relayed(f"127.0.0.1:{port}/", ration)
    first = seed(address, "--rails=tcp", f"--listen=127.0.0.1:{port}", f"--advertise={way[:-1]}")
    summary = pull(address, "--share", "-o", out / "next", "--timeout", str(2 * PATIENCE))
    assert not act
    assert summary["shared_bytes"] <= 4 * MIB
    assert tree(out / "next") == tree(large)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_puller_that_fails_before_the_next_comes(serve, seed, large, out, number):
    address = serve(large, "--rails=tcp").address
    seed(address).send_signal(number)
    summary = pull(address, "--share", "-o", out / "next", "--timeout", str(2 * PATIENCE))
    assert summary["shared_bytes"] == 0
    assert tree(out / "next") == tree(large)


def test_a_puller_that_serves_wrong_bytes(serve, seed, large, out):
    address = serve(large).address
    seed(address)
    flip(out / ".tensorrail-partial-seed/files/1.safetensors", MIB)
    assert pull(address, "--share", "-o", out / "next")["rejected_bytes"] > 0
    assert tree(out / "next") == tree(large)


@pytest.mark.parametrize("secret", [None, "a secret that both sides have"])
def test_a_stranger_gets_nothing_from_source_or_puller(
    serve, seed, large, out, monkeypatch, secret
):
    if secret:
        monkeypatch.setenv("TENSORRAIL_SECRET", secret)
    address, puller = serve(large).address, f"127.0.0.1:{free_port()}"
    seed(address, "--listen", puller)
    with monkeypatch.context() as stranger:
        stranger.delenv("TENSORRAIL_SECRET", raising=False)
        for place in address.split("/")[0], puller:
            message = refused("pull", f"{place}/{'a' * 32}", "--share", "-o", out / "stolen")
            assert "token" in message or "secret" in message
    assert not list(out.glob("*stolen"))
    assert pull(address, "--share")["shared_bytes"] > 0


def test_a_killed_puller_resumes_with_others(serve, seed, large, out):
    address = serve(large).address
    first = seed(address)
    first.kill()
    first.wait()
    summary = pull(address, "--share", "-o", out / "seed")
    assert summary["kept_bytes"] == summary["bytes"]
    assert tree(out / "seed") == tree(large)


def test_a_file_that_is_truncated_before_the_source_digests_it(serve, held, model, out):
    address = serve(model).address
    puller = held(address, "--share", "-o", out / "copy", written=0)
    os.truncate(model, MIB)
    puller.release()
    assert puller.wait(PATIENCE) == 1
    assert "was truncated" in puller.stderr.read()
    assert not os.listdir(out)


def test_a_change_at_the_source_fails_those_who_share_too(serve, seed, model, out):
    first = seed(serve(model).address)
    flip(model, MIB)
    first.release()
    assert first.wait(PATIENCE) == 1
    assert "was changed" in first.stderr.read()
    assert not tree(out)
