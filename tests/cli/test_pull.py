# SPDX-License-Identifier: Apache-2.0
"""Models arrive whole on each rail, and a pull that fails leaves the old output."""

import filecmp
import json
import mmap
import os
import pty
import resource
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from harness import (
    BIN,
    MIB,
    PATIENCE,
    contents,
    entry,
    in_namespace,
    layers,
    metadata,
    proc_number,
    pull,
    raw,
    refused,
    run,
    tree,
    until,
    write_shards,
    write_sparse,
)
from relay import flip_every, relay
from safetensors.numpy import save_file

RAILS = ["shm", "tcp"]


@pytest.fixture(scope="module")
def real_model():
    script = Path(__file__).with_name("real_model.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip(done.stderr.strip().splitlines()[-1])
    assert done.returncode == 0, done.stderr
    return Path(done.stdout.strip())


@pytest.fixture
def big(tmp_path):
    yield write_sparse(tmp_path / "big.safetensors", 512 * MIB)
    (tmp_path / "big.safetensors").unlink()


@pytest.fixture
def paused(spawn, out):
    """Starts a pull over an existing output, and stops it once it has written some tensor bytes."""

    def start(address, *args):
        (out / "copy").write_text("old")
        puller = spawn("pull", address, "-o", out / "copy", *args)
        until(lambda: puller.poll() is not None or proc_number(puller.pid, "io", "wchar") > MIB)
        puller.send_signal(signal.SIGSTOP)
        assert proc_number(puller.pid, "io", "wchar") < 400 * MIB
        return puller

    return start


def resume(puller):
    puller.send_signal(signal.SIGCONT)
    output, errors = puller.communicate(timeout=PATIENCE)
    assert (puller.returncode, output) == (1, ""), errors
    return errors


def assert_only_old_and_partial(out):
    assert sorted(os.listdir(out)) == [".tensorrail-partial-copy", "copy"]
    assert (out / "copy").read_text() == "old"
    shutil.rmtree(out / ".tensorrail-partial-copy")


@pytest.mark.parametrize("rail", RAILS)
def test_a_real_model_arrives_identical(serve, real_model, out, rail):
    summary = pull(serve(real_model).address, "-o", out / "copy", "--rails", rail)
    assert filecmp.cmp(real_model, out / "copy", shallow=False)
    tensors = contents(out / "copy")
    assert summary["tensors"] == len(tensors)
    assert summary["bytes"] == sum(len(data) for _, _, data in tensors.values())
    assert summary["rails"] == {rail: summary["bytes"]}
    (out / "copy").unlink()


@pytest.mark.parametrize("rail", RAILS)
@pytest.mark.parametrize("device", ["cpu", "emulated"])
@pytest.mark.parametrize("source", ["--memory=plain", "--memory=pool", "--device=emulated"])
def test_every_kind_of_memory(serve, model, out, source, device, rail):
    address = serve(model, source).address
    summary = pull(address, "-o", out / "copy", "--device", device, "--rails", rail)
    assert tree(out) == {"copy": model.read_bytes()}
    assert bool(summary["staged_bytes"]) == bool(summary["staged_reason"])
    gpus = (device == "emulated") + ("emulated" in source)
    if rail == "tcp":
        assert ("only host memory" in (summary["staged_reason"] or "")) == bool(gpus)
    elif gpus == 1:
        assert "between host and GPU" in summary["staged_reason"]


def test_the_cure_for_forbidden_ptrace_works(serve, model, monkeypatch):
    monkeypatch.setenv("TENSORRAIL_SHM_PTRACE", "0")
    assert "--memory pool" in pull(serve(model).address)["staged_reason"]
    assert pull(serve(model, "--memory", "pool").address)["staged_bytes"] == 0


def test_an_address_with_white_space_around_it(serve, model):
    assert pull(f" {serve(model).address}\r\n")["tensors"] == 18


@pytest.mark.parametrize("command", ["pull", "bench", "check"])
def test_the_token_leaves_the_command_line(serve, spawn, model, command):
    token = serve(model).address.split("/")[1]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        place = f"127.0.0.1:{listener.getsockname()[1]}"
        client = spawn(command, f"{place}/{token}")
        with listener.accept()[0]:
            line = Path(f"/proc/{client.pid}/cmdline").read_text()
    assert place in line
    assert token[:8] not in line


def test_an_address_that_is_not_on_the_command_line(serve, spawn, model, monkeypatch):
    server = spawn("serve", model)  # its output stays open
    assert "18 tensors" in run("pull", "-", stdin=server.stdout).stdout
    address = serve(model).address
    monkeypatch.setenv("TENSORRAIL_ADDRESS", address)
    assert "18 tensors" in run("pull").stdout
    assert "no address" in refused("pull", "-", input="", status=2)
    monkeypatch.setenv("TENSORRAIL_ADDRESS", "unused")
    assert pull(address)["tensors"] == 18


@pytest.mark.parametrize("rail", RAILS)
@pytest.mark.parametrize("device", ["cpu", "emulated"])
def test_verify_passes_good_bytes(serve, model, out, device, rail):
    address = serve(model, "--device", device, "--rails", rail).address
    assert pull(address, "-o", out / "copy", "--device", device)["verified"]
    assert pull(address, "--only", "*.bias", "--verify")["tensors"] == 6
    assert tree(out) == {"copy": model.read_bytes()}


@pytest.mark.parametrize("device", ["cpu", "emulated"])
def test_verify_finds_a_flipped_bit(serve, model, out, device):
    with relay(serve(model, "--rails", "tcp").address, flip_every(200_003)) as address:
        message = refused("pull", address, "-o", out / "copy", "--device", device)
        assert "checksum" in message
        assert not os.listdir(out)
        assert not pull(address, "-o", out / "copy", "--device", device, "--no-verify")["verified"]
    assert tree(out) != {"copy": model.read_bytes()}


def test_the_summary_explains_a_fallback(serve, model):
    address = serve(model, "--rails", "tcp").address
    reason = pull(address)["fallback"]["shm"]
    done = run("pull", address)
    assert "GB/s over tcp" in done.stdout
    assert f"fell back from shm: {reason}" in done.stdout
    assert done.stderr == ""


def test_only(serve, model, out):
    address = serve(model).address
    assert pull(address, "-o", out / "copy", "--only", "*.[13].*")["tensors"] == 6
    assert contents(out / "copy") == {k: v for k, v in contents(model).items() if k[7] in "13"}
    assert metadata(out / "copy") == metadata(model)
    message = refused("pull", address, "-o", out / "none", "--only", "*", "--only", "bias")
    assert "'bias' matches no tensor" in message
    assert os.listdir(out) == ["copy"]


def test_where_the_output_goes(serve, model, out):
    address = serve(model).address
    (out / "private").touch(0o600)
    (out / "link").symlink_to("private")
    for path in (out, f"{out}/new/", out / "link", model):
        pull(address, "-o", path)
    names = ["model.safetensors", "new/model.safetensors", "private", "link"]
    assert tree(out) == dict.fromkeys(names, model.read_bytes())
    assert (out / "private").stat().st_mode & 0o777 == 0o600
    os.mkfifo(out / "pipe")
    assert "not a file" in refused("pull", address, "-o", out / "pipe")
    assert "does not exist" in refused("pull", address, "-o", out / "a" / "b")


def test_wrong_addresses(serve, model):
    address = serve(model).address
    place, token = address.split("/")
    wrong = token[1:] + ("a" if token[0] != "a" else "b")
    message = refused("pull", f"{place}/{wrong}")
    assert "token" in message
    assert wrong not in message
    assert "token" in refused("pull", place).lower()
    assert "HOST:PORT" in refused("pull", "127.0.0.1")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{unused.getsockname()[1]}/{token}"
        assert "refused" in refused("pull", closed, "--timeout", "0.2")
        impatient = os.environ | {"TENSORRAIL_TIMEOUT": "100ms"}
        assert "waiting up to 0.1 s" in refused("pull", closed, env=impatient)
        assert "up to 0.2 s" in refused("pull", closed, "--timeout", "200ms", env=impatient)
    assert "in use" in refused("serve", model, "--listen", place)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_serve_prints_only_its_address(serve, model, number):
    server = serve(model)
    pull(server.address)
    server.send_signal(number)
    output, errors = server.communicate(timeout=PATIENCE)
    assert (server.returncode, output) == (0, "")
    assert server.address.split("/")[1] not in errors


def test_many_pullers_at_once(serve, spawn, model, out):
    address = serve(model).address
    pullers = [
        spawn("pull", address, "-o", out / str(i), "--rails", RAILS[i % 2]) for i in range(12)
    ]
    for puller in pullers:
        assert puller.wait(PATIENCE) == 0, puller.stderr.read()
    assert tree(out) == {str(i): model.read_bytes() for i in range(12)}


@pytest.mark.parametrize("rail", RAILS)
def test_a_stopped_puller_holds_nobody_up(serve, paused, big, out, rail):
    address = serve(big, "--rails", rail).address
    paused(address)
    assert pull(address)["bytes"] == 512 * MIB
    assert_only_old_and_partial(out)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_the_old_output(serve, paused, big, out, number):
    puller = paused(serve(big).address)
    puller.send_signal(number)
    puller.send_signal(signal.SIGCONT)
    assert puller.wait(PATIENCE) == -number
    assert_only_old_and_partial(out)


@pytest.mark.parametrize("rail", RAILS)
def test_a_server_that_dies(serve, paused, big, out, rail):
    server = serve(big, "--rails", rail)
    puller = paused(server.address)
    server.kill()
    server.wait()
    assert "big.safetensors" in resume(puller)
    assert_only_old_and_partial(out)


def test_a_server_that_falls_silent(serve, paused, big, out):
    server = serve(big, "--rails", "tcp")
    puller = paused(server.address, "--timeout", "2")
    server.send_signal(signal.SIGSTOP)
    assert "--timeout" in resume(puller)
    assert_only_old_and_partial(out)


def overwrite(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"!")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("rail", "device", "ptrace"),
    [("shm", "cpu", "1"), ("shm", "cpu", "0"), ("shm", "emulated", "1"), ("tcp", "cpu", "1")],
)
def test_a_file_truncated_in_mid_pull(serve, paused, big, out, monkeypatch, rail, device, ptrace):
    monkeypatch.setenv("TENSORRAIL_SHM_PTRACE", ptrace)
    address = serve(big, "--rails", rail).address
    puller = paused(address, "--device", device)
    os.truncate(big, MIB)
    assert "big.safetensors was truncated" in resume(puller)
    assert tree(out) == {"copy": b"old"}
    assert "restart" in refused("pull", address)


def test_a_file_changed_in_mid_pull(serve, paused, big, out):
    puller = paused(serve(big).address)
    overwrite(big)
    assert "big.safetensors was changed" in resume(puller)
    assert tree(out) == {"copy": b"old"}


def test_a_new_owner_mode_or_name_is_no_change(serve, model, out):
    expected, address = model.read_bytes(), serve(model).address
    for act in (
        lambda: os.chown(model, -1, model.stat().st_gid),
        lambda: model.chmod(model.stat().st_mode),
        lambda: (os.link(model, out / "backup"), os.unlink(out / "backup")),
        lambda: model.rename(model.with_name("moved")),
    ):
        act()
        pull(address, "-o", out / "copy")
        assert tree(out) == {"copy": expected}


@pytest.mark.parametrize("mapped", [False, True])
def test_a_chmod_does_not_hide_a_write(serve, model, mapped):
    address, before = serve(model).address, model.stat()
    if mapped:
        with model.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
            mapping[-1] ^= 1
        os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    else:
        overwrite(model)
    model.chmod(0o400)
    assert "was changed" in refused("pull", address)


def test_a_writer_that_had_the_file_mapped_already(serve, model):
    kind = subprocess.check_output(["stat", "-f", "-c%T", model], text=True).strip()
    if kind in ("tmpfs", "overlayfs"):
        pytest.skip(f"{kind} may not record a store through a mapping")
    with model.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[-1] ^= 1
        address = serve(model).address
        mapping[-1] ^= 1
        assert "was changed" in refused("pull", address)


@pytest.mark.parametrize("memory", ["plain", "pool"])
def test_the_first_model_is_served_while_it_lasts(serve, model, out, memory):
    """A mapped file outlives its name, and a loaded one outlives its bytes."""
    expected = model.read_bytes()
    address = serve(model, "--memory", memory).address
    if memory == "pool":
        overwrite(model)
    save_file(layers(9, 1), model.with_name("next"))
    model.with_name("next").replace(model)
    pull(address, "-o", out / "copy")
    assert tree(out) == {"copy": expected}


@pytest.mark.parametrize("source", ["file", "folder"])
def test_a_full_disk(serve, model, tmp_path, out, source):
    address = serve(model if source == "file" else write_shards(tmp_path / "source")).address
    script = """mount -t tmpfs -o size=200k none out && cd out && echo old >old.safetensors
        "$@"; echo $?; ls -A; cat old.safetensors"""
    target = "old.safetensors" if source == "file" else "new"
    done = run("pull", address, "-o", target, prefix=in_namespace(script), cwd=tmp_path)
    assert done.stdout.split() == ["1", "old.safetensors", "old"]
    assert "No space left" in done.stderr


def test_a_file_size_limit(serve, model, out):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 * MIB, 2 * MIB))

    address = serve(model).address
    assert "ulimit -f" in refused("pull", address, "-o", out / "copy", preexec_fn=limit)
    assert not os.listdir(out)


def peak_memory(spawn, *args):
    """In MiB. The kernel's own figure for a child would include this process, from before exec."""
    process, peak = spawn(*args), 0

    def ended():
        nonlocal peak
        try:
            peak = proc_number(process.pid, "status", "VmHWM")
        except (StopIteration, ProcessLookupError):
            return True
        return False

    until(ended)
    assert process.wait(PATIENCE) == 0, process.stderr.read()
    return peak / 1024


@pytest.mark.parametrize(("rail", "save"), [("shm", True), ("tcp", False)])
def test_memory_does_not_grow_with_the_model(serve, spawn, tmp_path, out, rail, save):
    peaks, args = [], ["--rails", rail] + ["-o", out / "copy"] * save
    for size in (96, 352):
        server = serve(write_sparse(tmp_path / str(size), size * MIB))
        puller = peak_memory(spawn, "pull", server.address, *args)
        peaks.append(puller + proc_number(server.pid, "status", "RssAnon") / 1024)
    (out / "copy").unlink(missing_ok=True)
    assert 0 < peaks[1] < peaks[0] + 128


def test_a_model_larger_than_memory(listen, big, tmp_path):
    """The server is told that 100 MiB are free. It must not keep the model mapped in."""
    (tmp_path / "meminfo").write_text("MemAvailable: 102400 kB\n")
    program, *args = in_namespace('mount --bind meminfo /proc/meminfo && exec "$@"')
    too_large = refused("serve", big, "--memory=pool", prefix=[program, *args], cwd=tmp_path)
    assert "100 MiB of memory is available" in too_large
    server = listen(*args, BIN, "serve", big, "--rails=tcp", program=program, cwd=tmp_path)
    assert pull(server.address)["bytes"] == 512 * MIB
    until(lambda: proc_number(server.pid, "status", "RssFile") < 100 * 1024)


@pytest.mark.parametrize("rail", RAILS)
def test_a_tensor_a_terabyte_into_its_file(serve, tmp_path, out, rail):
    hole, source = 1 << 40, tmp_path / "source"
    tensors = {"hole": entry("U8", [hole], 0, hole), "last": entry("U8", [4], hole, hole + 4)}
    with source.open("wb") as file:
        file.write(raw(tensors))
        file.seek(hole, os.SEEK_CUR)
        file.write(b"tail")
    pull(serve(source, "--rails", rail).address, "-o", out / "copy", "--only", "last")
    source.unlink()
    assert contents(out / "copy") == {"last": ("U8", [4], b"tail")}


def test_progress_shows_on_a_terminal(serve, spawn, model):
    ours, theirs = pty.openpty()
    puller = spawn("pull", serve(model).address, "--json", stderr=theirs)
    assert json.loads(puller.communicate(timeout=PATIENCE)[0])["tensors"] == 18
    os.write(theirs, b"\n")
    os.close(theirs)
    with open(ours, "rb") as terminal:
        frames = terminal.readline().decode().split("\r")
    assert "  0%" in frames[1]
    assert any("####] 100%" in frame for frame in frames)
    assert frames[-3].isspace()
    assert max(map(len, frames)) < 80
