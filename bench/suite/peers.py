# SPDX-License-Identifier: Apache-2.0
"""How to run each peer. bench/install-peers installs them."""

import csv
import os
import shlex
from collections.abc import Callable

from suite.model import CannotRun, Figures, Measure
from suite.process import (
    BUILD,
    PEERS,
    ROOT,
    Command,
    Outcome,
    Variables,
    first_line,
    free_port,
    program,
    run_pair,
)

TIMEOUT = 20.0
UCX = PEERS / "ucx"
PYTHON = PEERS / "venv/bin/python"
UCX_VERSION = first_line(UCX / "bin/ucx_info", "-v")
LIBFABRIC_VERSION = first_line("sh", "-c", "fi_info --version | grep '^libfabric:'")


def split(settings: str) -> tuple[dict[str, str], list[str]]:
    """Variables and arguments, from settings that are written as in a shell."""
    words = shlex.split(settings)
    variables = dict(word.split("=", 1) for word in words if "=" in word)
    return variables, [word for word in words if "=" not in word]


def package_version(name: str) -> Callable[[], str]:
    return first_line(PYTHON, "-c", f"import importlib.metadata as m; print(m.version({name!r}))")


def each(command: list[object], *settings: str, env: Variables | None = None) -> dict[str, Measure]:
    """One program under each of those settings."""
    measures = {}
    for label in settings:
        variables, arguments = split(label)
        measures[label] = program(
            *command, *arguments, env={**(env or {}), **variables}, timeout=TIMEOUT
        )
    return measures


def own(name: str, *settings: str, under: Command = ()) -> dict[str, Measure]:
    """A program that is built from bench/, perhaps under another command."""
    return each([*under, BUILD / name], *settings, env={"UCX_NET_DEVICES": "lo"})


def script(name: str, *settings: str, **env: str) -> dict[str, Measure]:
    """A script in bench/peers."""
    env |= {"UCX_NET_DEVICES": "lo", "OMP_NUM_THREADS": "1", "MC_LOG_LEVEL": "ERROR"}
    env["PYTHONPATH"] = str(BUILD / "python")
    return each([PYTHON, ROOT / f"bench/peers/with_{name}.py"], *settings, env=env)


def counted(attempt: Callable[[int], Figures], rate: float) -> Measure:
    """For a tool that takes a count of ops. `rate` is a first guess at its ops a second."""

    def measure(seconds: float) -> Figures:
        nonlocal rate
        figures = attempt(max(round(rate * seconds), 4))
        rate = figures["ops_per_s"]
        return figures

    return measure


def run_pollers(server: Command, client: Command, port: int, env: Variables) -> Outcome:
    """Each gets a core, since two pollers that share one wait a time slice for every message."""
    first, *others = sorted(os.sched_getaffinity(0))
    server = ["taskset", "-c", first, *server]
    client = ["taskset", "-c", others[0] if others else first, *client]
    return run_pair(server, client, port, env, TIMEOUT)


def rates(size: int, microseconds: float, cores: float) -> Figures:
    if not microseconds > 0:
        raise CannotRun("it reported no time")
    return {
        "latency_us_mean": microseconds,
        "ops_per_s": 1e6 / microseconds,
        "gbytes_per_s": size / microseconds / 1e3,
        "cores": cores,
    }


def read_perftest(output: str) -> float:
    """Mean microseconds an op, or half a round trip. The MB/s that it prints are MiB/s."""
    try:
        (*_, last) = csv.DictReader(line for line in output.splitlines() if line.count(",") > 5)
        latency, rate = float(last["overall_lat"]), float(last["overall_mr"])
    except (ValueError, KeyError, TypeError):
        raise CannotRun(f"cannot read ucx_perftest's output: {output[-200:]!r}") from None
    return 1e6 / rate if rate > 1e3 * latency else latency  # whichever has more digits


def read_pingpong(output: str) -> float:
    try:
        head, values = (line.split() for line in output.splitlines()[-2:])
        return float(values[head.index("usec/xfer")])
    except (ValueError, IndexError):
        raise CannotRun(f"cannot read fi_pingpong's output: {output[-200:]!r}") from None


def ucx_perftest(size: int, rate: float, *settings: str) -> dict[str, Measure]:
    """Each setting names its test, as in "UCX_TLS=tcp -t tag_bw"."""

    def under(label: str) -> Measure:
        variables, arguments = split(label)

        def attempt(count: int) -> Figures:
            port = free_port()
            server = [UCX / "bin/ucx_perftest", "-p", port, *arguments, "-s", size]
            client = [*server, "-n", count, "-w", count // 4, "-f", "-v", "127.0.0.1"]
            outcome = run_pollers(server, client, port, {"UCX_NET_DEVICES": "lo", **variables})
            return rates(size, read_perftest(outcome.output), outcome.cores)

        return counted(attempt, rate)

    return {label: under(label) for label in settings}


def fi_pingpong(size: int, rate: float, *settings: str) -> dict[str, Measure]:
    def under(label: str) -> Measure:
        variables, arguments = split(label)

        def attempt(count: int) -> Figures:
            port = free_port()
            both = ["fi_pingpong", *arguments, "-S", size, "-I", count // 2]
            server, client = [*both, "-B", port], [*both, "-P", port, "127.0.0.1"]
            outcome = run_pollers(server, client, port, variables)
            return rates(size, read_pingpong(outcome.output), outcome.cores)

        return counted(attempt, rate)

    return {label: under(label) for label in settings}
