# SPDX-License-Identifier: Apache-2.0
"""Fixtures that the program's tests share."""

import os
import signal
import subprocess
from contextlib import ExitStack, suppress

import pytest
from safetensors.numpy import save_file

pytest.register_assert_rewrite("harness")

from harness import BIN, PATIENCE, compiled, layers, preloading, until, write_large  # noqa: E402


@pytest.fixture(autouse=True)
def _default_settings(monkeypatch):
    for name in ("TENSORRAIL_RAILS", "TENSORRAIL_SECRET", "TENSORRAIL_LOG", "TENSORRAIL_ADDRESS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def spawn():
    """Starts processes, and kills those that are left when the test ends."""
    processes = []

    def start(*args, program=BIN, **kwargs):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | kwargs
        processes.append(subprocess.Popen([program, *args], **options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def listen(spawn):
    """Starts commands that print an address. Each must end cleanly on SIGTERM."""
    servers = []

    def start(*args, **kwargs):
        server = spawn(*args, **kwargs)
        server.address = server.stdout.readline().strip()
        assert server.address, server.stderr.read()
        servers.append(server)
        return server

    yield start
    for server in servers:
        if server.returncode is None:
            server.send_signal(signal.SIGCONT)
            server.terminate()
            _, errors = server.communicate(timeout=PATIENCE)
            assert server.returncode == 0, errors


@pytest.fixture
def serve(listen):
    return lambda path, *args: listen("serve", path, *args)


@pytest.fixture(scope="session")
def gate(tmp_path_factory):
    env = preloading(compiled("gate.c", tmp_path_factory.mktemp("gate")))
    return {name: env[name] for name in ("LD_PRELOAD", "ASAN_OPTIONS")}


@pytest.fixture
def held(spawn, gate, tmp_path_factory):
    """Starts a pull, and returns once gate.c holds it. Its `release` lets it go on."""

    def start(*args, written=None):
        fifo = tmp_path_factory.mktemp("held") / "gate"
        os.mkfifo(fifo)
        env = os.environ | gate | {"GATE": fifo}
        if written is not None:
            env["GATE_BYTES"] = str(written)
        puller = spawn("pull", *args, env=env)

        def arrived():
            assert puller.poll() is None, puller.stderr.read()
            with suppress(OSError):
                end = os.fdopen(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK), "wb")
                puller.release = ends.enter_context(end).close
            return hasattr(puller, "release")

        until(arrived)
        return puller

    with ExitStack() as ends:
        yield start


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    return write_large(tmp_path_factory.mktemp("large"))


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file(layers(0, 6, rows=500), path, {"format": "pt", "note": 'a "b" \u00e9'})
    return path


@pytest.fixture
def out(tmp_path):
    """An empty folder, so that any litter shows."""
    (tmp_path / "out").mkdir()
    return tmp_path / "out"
