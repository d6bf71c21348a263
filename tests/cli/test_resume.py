# SPDX-License-Identifier: Apache-2.0
"""A pull fetches only what its destination lacks, and waits for a server that comes late."""

import json
import os
import shutil
import signal

import pytest
from harness import (
    MIB,
    PATIENCE,
    contents,
    flip,
    free_port,
    pull,
    refused,
    run,
    signal_taken,
    tree,
    write_large,
)

PARTIAL = ".tensorrail-partial"


def moved(summary):
    assert sum(summary["rails"].values()) <= summary["bytes"] - summary["kept_bytes"] + MIB // 16
    return summary["bytes"] - summary["kept_bytes"]


@pytest.fixture
def interrupt(held):
    """Ends a pull that has written half of the large model."""

    def start(*args, number=signal.SIGKILL):
        puller = held(*args, written=6 * MIB)
        signal_taken(puller, number)
        puller.release()
        assert puller.wait(PATIENCE) == -number
        return puller.stderr.read()

    return start


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("target", [".", "new"])
def test_a_pull_resumes(serve, interrupt, large, out, target, number):
    address = serve(large).address
    message = interrupt(address, "-o", out / target, number=number)
    assert ("the same command resumes" in message) == (number == signal.SIGINT)
    assert os.listdir(out) == [PARTIAL if target == "." else f"{PARTIAL}-new"]
    assert moved(pull(address, "-o", out / target)) < 7 * MIB
    assert tree(out / target) == tree(large)
    assert not list(out.glob(".tensorrail*"))


def test_a_merge_resumes_on_a_device_from_another_server(serve, interrupt, large, out):
    args = "-o", out / "one.safetensors", "--only", "*[013]", "--device", "emulated"
    interrupt(serve(large).address, *args)
    assert moved(pull(serve(large).address, *args)) < 4 * MIB
    expected = {k: v for path in large.glob("*.safetensors") for k, v in contents(path).items()}
    assert contents(out / "one.safetensors") == {k: v for k, v in expected.items() if k != "w2"}
    assert os.listdir(out) == ["one.safetensors"]


@pytest.mark.parametrize("share", [[], ["--share"]])
def test_damage_in_the_partial_files_is_found(serve, interrupt, large, out, share):
    address = serve(large).address
    interrupt(address, "-o", out)
    flip(out / PARTIAL / "files/0.safetensors", 2 * MIB)
    assert 0 < pull(address, "-o", out, *share)["kept_bytes"] < 7 * MIB
    assert tree(out) == tree(large)


def test_another_model_at_the_address_gets_nothing_of_the_first(serve, interrupt, large, out):
    interrupt(serve(large).address, "-o", out / "new")
    other = write_large(out.with_name("other"), seed=2, shards=2)
    assert pull(serve(other).address, "-o", out / "new")["kept_bytes"] == 0
    assert (os.listdir(out), tree(out / "new")) == (["new"], tree(other))


def test_a_mistake_in_the_next_command_keeps_the_partial_files(serve, interrupt, large, out):
    address = serve(large).address
    interrupt(address, "-o", out)
    refused("pull", address, "-o", out, "--only", "absent")
    assert moved(pull(address, "-o", out)) < 7 * MIB


@pytest.mark.parametrize("share", [[], ["--share"]])
def test_files_that_are_right_stay(serve, large, out, share):
    shutil.copytree(large, out, dirs_exist_ok=True)
    flip(out / "1.safetensors", 3 * MIB)  # in its last bytes
    flip(out / "2.safetensors", 20)  # in its header
    before = {path.name: path.stat().st_ino for path in out.iterdir()}
    address = serve(large).address
    assert moved(pull(address, "-o", out, *share)) == 6 * MIB
    assert tree(out) == tree(large)
    changed = {path.name for path in out.iterdir() if path.stat().st_ino != before[path.name]}
    assert changed == {"1.safetensors", "2.safetensors"}
    assert f"{out} is up to date: " in run("pull", address, "-o", out, *share).stdout
    flip(out / "2.safetensors", 20)
    assert "9.0 MiB was there already" in run("pull", address, "-o", out, *share).stdout


def test_version_1_of_the_partial_folder_resumes(serve, large, out):
    shutil.copytree(large, out / PARTIAL / "files")
    os.truncate(out / PARTIAL / "files/3.safetensors", 0)
    (out / PARTIAL / "version").write_text("tensorrail partial pull 1\n")
    assert moved(pull(serve(large).address, "-o", out)) == 3 * MIB
    assert tree(out) == tree(large)


def test_a_later_version_is_left_alone(serve, interrupt, large, out):
    address = serve(large).address
    interrupt(address, "-o", out)
    assert (out / PARTIAL / "version").read_text() == "tensorrail partial pull 1\n"
    (out / PARTIAL / "version").write_text("tensorrail partial pull 2\n")
    before = tree(out)
    assert 'pull 2", and this release knows version 1' in refused("pull", address, "-o", out)
    assert tree(out) == before


def test_links_in_the_partial_folder_are_not_written_through(serve, large, tmp_path, out):
    mine, files, address = tmp_path / "mine", out / PARTIAL / "files", serve(large).address
    mine.mkdir()
    for name in "ab":
        (mine / name).write_text("mine")
    (out / PARTIAL).symlink_to(mine)
    assert "not a folder of yours" in refused("pull", address, "-o", out)
    (out / PARTIAL).unlink()
    files.mkdir(parents=True)
    (files / "0.safetensors").symlink_to(mine / "a")
    (files / "1.safetensors").hardlink_to(mine / "b")
    (files / "elsewhere").symlink_to(mine)
    pull(address, "-o", out)
    assert (tree(out), tree(mine)) == (tree(large), dict.fromkeys("ab", b"mine"))


def test_losing_the_partial_files_in_mid_pull_spares_the_old_model(serve, held, large, out):
    before = tree(write_large(out, seed=2))
    puller = held(serve(large).address, "-o", out)
    shutil.rmtree(out / PARTIAL)
    puller.release()
    assert puller.wait(PATIENCE) == 1
    assert "was removed" in puller.stderr.read()
    assert tree(out) == before


def test_a_second_pull_to_one_place_waits_and_moves_nothing(serve, spawn, held, large, out):
    args = serve(large).address, "-o", out / "new"
    first, second = held(*args, written=MIB), spawn("pull", *args, "--json")
    assert "waiting for the other pull" in second.stderr.readline()
    first.release()
    assert moved(json.loads(second.communicate(timeout=PATIENCE)[0])) == 0
    assert first.wait(PATIENCE) == 0
    assert (os.listdir(out), tree(out / "new")) == (["new"], tree(large))


@pytest.mark.parametrize("share", [[], ["--share"]])
def test_a_pull_waits_for_its_server(serve, spawn, model, out, monkeypatch, share):
    monkeypatch.setenv("TENSORRAIL_SECRET", "a secret that both sides have")
    place = f"127.0.0.1:{free_port()}"
    early, impatient = (spawn("pull", place, "-o", out / name, *share) for name in "ab")
    for puller in early, impatient:
        assert "waiting up to 30 s" in puller.stderr.readline()
    impatient.send_signal(signal.SIGINT)
    assert impatient.wait(PATIENCE) == -signal.SIGINT
    serve(model, "--listen", place)
    assert early.wait(PATIENCE) == 0, early.stderr.read()
    assert tree(out) == {"a": model.read_bytes()}


def test_a_server_that_no_rail_reaches_is_not_waited_for(serve, model):
    message = refused("pull", serve(model, "--rails", "tcp").address, "--rails", "shm")
    assert "rail" in message
    assert "waiting" not in message
