# SPDX-License-Identifier: Apache-2.0
"""The tests' side of worker.py: NIXL's installations, agents in processes, and their memory."""

import fcntl
import os
import pickle
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from worker import PATIENCE

import tensorrail

MIB = 1 << 20
PAGE = 4096
GPUS = ["cuda:0"] if tensorrail.devices() else []


@dataclass(frozen=True)
class Site:
    """A folder into which one wheel of NIXL was installed."""

    path: Path

    @property
    def wheel(self):
        (info,) = self.path.glob("nixl_*.dist-info")
        return info.stem

    @property
    def package(self):
        return self.wheel.split("-")[0]

    @property
    def release(self):
        return self.wheel.split("-")[1]

    @property
    def plugins(self):
        return self.path / f".{self.package}.mesonpy.libs/plugins"

    @property
    def env(self):
        path = f"{self.path}:{Path(tensorrail.__file__).parents[1]}"
        return os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}

    def manage(self, action, prefix=()):
        command = [*prefix, sys.executable, "-m", "tensorrail.nixl", action]
        return subprocess.run(command, env=self.env, capture_output=True, text=True)


# From the oldest to the newest.
SITES = [Site(Path(path)) for path in os.environ.get("TRL_NIXL_SITES", "").split(":") if path]


class Agent:
    """Its other methods are those of Worker."""

    def __init__(self, site, prefix=()):
        self.site, self.name, self.reusable = site, None, not prefix
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        fcntl.fcntl(self._log, fcntl.F_SETFL, os.O_APPEND)
        command = [*prefix, sys.executable, Path(__file__).with_name("worker.py"), site.package]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, env=site.env, stdin=pipe, stdout=pipe, stderr=self._log
        )

    def _call(self, method, *arguments):
        pickle.dump((method, arguments), self.process.stdin)
        self.process.stdin.flush()
        assert select.select([self.process.stdout], [], [], 2 * PATIENCE)[0], f"{method} is stuck"
        assert self.process.stdout.peek(1), f"the agent died with {self.process.wait()}"
        result, failure = pickle.load(self.process.stdout)
        assert not failure, failure
        return result

    def __getattr__(self, method):
        return partial(self._call, method)

    @property
    def log(self):
        return os.pread(self._log.fileno(), 16 * MIB, 0).decode(errors="replace")

    def clear(self):
        self.close()
        self._log.truncate(0)

    def meet(self, other):
        assert (
            self.nixl("add_remote_agent", other.nixl("get_agent_metadata")) == other.name.encode()
        )

    def endpoint(self):
        return re.search(rb"([0-9.]+:\d+)/[0-9a-f]+", self.nixl("get_agent_metadata"))[1].decode()

    def buffer(self, size=MIB, seed=None, device="cpu", label=None):
        """Registered memory, which holds zeros or the seed's pattern."""
        label = label or ("DRAM" if device == "cpu" else "VRAM")
        made = Buffer(self, self.allocate(size, device), size, label)
        if seed is not None:
            self.store(made.address, pattern(seed, size))
        assert self.register(made.address, size, label) is None
        return made

    def move(self, direction, local, remote, message=b""):
        """Moves the whole of a buffer, and returns the final state."""
        handle = self.prepare(direction, local.whole, remote.whole, remote.owner.name, message)
        return handle if isinstance(handle, str) else self.run(handle)

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)
        self.await_stop()

    def await_stop(self):
        tasks = Path(f"/proc/{self.process.pid}/task")
        eventually(lambda: all(") T " in stat.read_text() for stat in tasks.glob("*/stat")))

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.reusable = False
        self.process.kill()
        self.process.wait()


@dataclass
class Buffer:
    owner: Agent
    address: int
    size: int
    label: str

    @property
    def whole(self):
        return self.label, [(self.address, self.size)]

    def pages(self, numbers, size=PAGE):
        return self.label, [(self.address + int(number) * size, size) for number in numbers]

    def load(self):
        return self.owner.load(self.address)

    def holds(self, seed):
        return self.load() == (bytes(self.size) if seed is None else pattern(seed, self.size))

    def peek(self):
        """The bytes of host memory, even while its owner is stopped."""
        with open(f"/proc/{self.owner.process.pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), self.size, self.address)

    def deregister(self):
        self.owner.deregister(self.address, self.size, self.label)


def pattern(seed, size):
    """No byte of it is zero."""
    return np.random.default_rng(seed).integers(1, 256, size, np.uint8).tobytes()


def eventually(condition):
    until = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < until, "it never happened"
        time.sleep(0.005)
