# SPDX-License-Identifier: Apache-2.0
"""Runs the programs that are measured, and ends them whatever happens."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from suite.model import CannotRun, Figures, Measure

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TRL_BENCH_BUILD", ROOT / "build")).resolve()
PEERS = Path(os.environ.get("TRL_BENCH_PEERS", ROOT / "build-peers")).resolve()
TIMEOUT = 60.0
TCP_LISTEN = "0A"

Command = Sequence[object]
Variables = Mapping[str, str]


@dataclass(frozen=True)
class Outcome:
    output: str
    cores: float  # CPU seconds for each second of the processes' whole life
    peak_bytes: int  # of the largest process


class Child:
    """A program in a process group of its own, which is killed at the deadline or on leaving."""

    def __init__(self, command: Command, env: Variables | None, timeout: float) -> None:
        words = [str(word) for word in command]
        self.name = Path(words[0]).name
        self.timeout = timeout
        self.began = time.monotonic()
        with contextlib.ExitStack() as stack:
            # Files, since nobody reads a pipe while the program is being timed.
            self.out = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            self.err = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            try:
                # Not a session of its own, which would lose the scheduler's group and its priority.
                self.process = subprocess.Popen(
                    words,
                    env={**os.environ, **(env or {})},
                    stdin=subprocess.DEVNULL,
                    stdout=self.out,
                    stderr=self.err,
                    preexec_fn=os.setpgrp,
                )
            except OSError as error:
                raise CannotRun(f"cannot start {words[0]}: {error.strerror}") from None
            self.files = stack.pop_all()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.returncode is None:
            self.kill()
            self.process.wait()
        self.files.close()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def has_ended(self, wait: bool = False) -> bool:
        """Leaves it unreaped, so that its group's id cannot go to another process."""
        flags = os.WEXITED | os.WNOWAIT | (0 if wait else os.WNOHANG)
        return os.waitid(os.P_PID, self.process.pid, flags) is not None

    def time_left(self) -> float:
        return self.began + self.timeout - time.monotonic()

    def finish(self) -> Outcome:
        watchdog = threading.Timer(self.time_left(), self.kill)
        watchdog.start()
        try:
            self.has_ended(wait=True)
        finally:
            watchdog.cancel()
            watchdog.join()
        self.kill()
        _, status, usage = os.wait4(self.process.pid, 0)
        self.process.returncode = code = os.waitstatus_to_exitcode(status)
        self.out.seek(0)
        self.err.seek(0)
        output = self.out.read()
        if code and self.time_left() <= 0:
            raise CannotRun(f"{self.name} did not end within {self.timeout:g} s")
        if code:
            lines = (self.err.read().strip() or output.strip()).splitlines() or ["no message"]
            raise CannotRun(f"{self.name} ended with status {code}: {lines[-1][:300]}")
        cores = (usage.ru_utime + usage.ru_stime) / (time.monotonic() - self.began)
        return Outcome(output, cores, usage.ru_maxrss * 1024)


def run(command: Command, env: Variables | None = None, timeout: float = TIMEOUT) -> Outcome:
    with Child(command, env, timeout) as child:
        return child.finish()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    """Asks the kernel, since a server may take a test connection for its one client."""
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    lines = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()]
    return any(line[1].endswith(f":{port:04X}") and line[3] == TCP_LISTEN for line in lines)


def run_pair(
    server: Command,
    client: Command,
    port: int,
    env: Variables | None = None,
    timeout: float = TIMEOUT,
) -> Outcome:
    """Starts the client once the server listens on `port`. The output is the client's."""
    with Child(server, env, timeout) as serving:
        while not is_listening(port):
            if serving.has_ended() or serving.time_left() <= 0:
                serving.finish()
                raise CannotRun(f"{serving.name} ended before it listened")
            time.sleep(0.002)
        asked = run(client, env, timeout)
        served = serving.finish()
    return Outcome(
        asked.output, asked.cores + served.cores, max(asked.peak_bytes, served.peak_bytes)
    )


def figures_of(outcome: Outcome) -> Figures:
    """The last JSON object that a program printed on a line of its own."""
    for line in reversed(outcome.output.splitlines()):
        if line.startswith("{"):
            with contextlib.suppress(ValueError):
                return {"peak_bytes": outcome.peak_bytes, **json.loads(line)}
    raise CannotRun("it printed no line of JSON")


def program(*command: object, env: Variables | None = None, timeout: float = TIMEOUT) -> Measure:
    """A program that takes --seconds, starts its own other end and prints its figures as JSON."""

    def measure(seconds: float) -> Figures:
        return figures_of(run([*command, "--seconds", f"{seconds:f}"], env, timeout + 2 * seconds))

    return measure


def tensorrail(options: str, under: Command = ()) -> dict[str, Measure]:
    """The settings of a contender that is `tensorrail bench`, perhaps under another command."""
    command = [*under, BUILD / "tensorrail", "bench", "--json", *shlex.split(options)]
    return {options: program(*command)}


def first_line(*command: object, env: Variables | None = None) -> Callable[[], str]:
    """A contender's version, as that command prints it."""
    return lambda: run(command, env).output.strip().partition("\n")[0].strip("# ")
