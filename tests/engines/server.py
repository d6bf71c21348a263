# SPDX-License-Identifier: Apache-2.0
"""An engine's server: its processes, its log, its counters, and requests to it."""

import contextlib
import http.client
import itertools
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

HERE = Path(__file__).parent
ENGINES = Path(os.environ.get("ENGINES", HERE.parents[1] / "build-engines")).absolute()
PROGRAMS = ENGINES / "env/bin"
LOGS = ENGINES / "logs"
# Only a request that hangs takes this many seconds.
PATIENCE = 300
ports = itertools.count(8000, 100)


class RefusedError(Exception):
    """The server answered with an error."""


def until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.25)


def total(text, name, **labels):
    """Sums the series of Prometheus's text that have this name and these labels."""
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


def environment(**variables):
    """The whole environment of an engine: offline, unreported, and on one thread."""
    return {
        "PATH": f"{PROGRAMS}:{os.environ['PATH']}",
        "PYTHONPATH": str(HERE / "cpu"),
        "PYTHONUNBUFFERED": "1",
        "HOME": str(ENGINES / "home"),
        "HF_HUB_OFFLINE": "1",
        "DO_NOT_TRACK": "1",
        "OMP_NUM_THREADS": "1",
        "TORCH_COMPILE_DISABLE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        **variables,
    }


class Call:
    """An HTTP request that has been sent. The server works on it until it is read or aborted."""

    def __init__(self, server, path, body=None):
        self.connection = http.client.HTTPConnection(server.host.address, server.port, PATIENCE)
        if body is None:
            self.connection.request("GET", path)
        else:
            headers = {"Content-Type": "application/json"}
            self.connection.request("POST", path, json.dumps(body), headers)

    def text(self):
        with contextlib.closing(self.connection):
            response = self.connection.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise RefusedError(f"{response.status}: {text}")
        return text

    def json(self):
        return json.loads(self.text())

    def abort(self):
        self.connection.close()


class Server(contextlib.AbstractContextManager):
    """A subclass sets `command`, adds to `variables`, and names a path that shows it is `UP`."""

    def __init__(self, name, host, variables):
        self.host, self.port = host, next(ports)
        self.folder = LOGS / name
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        self.log = self.folder / "log"
        self.variables = environment(
            TENSORRAIL_METRICS_DIR=str(self.folder), TENSORRAIL_METRICS_INTERVAL="1s", **variables
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*self.host.enter, *map(str, self.command)],
                env=self.variables,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_until_up(self):
        def up():
            assert self.process.poll() is None, f"{self.log} ends:\n{self.log.read_text()[-3000:]}"
            try:
                Call(self, self.UP).text()
            except (ConnectionError, RefusedError):
                return False
            return True

        until(up, f"the server of {self.log} was up", seconds=900)

    def kill(self):
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    @contextlib.contextmanager
    def frozen(self):
        os.killpg(self.process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self.process.pid, signal.SIGCONT)

    def counter(self, name, **labels):
        """One of the engine's own."""
        return total(Call(self, "/metrics").text(), name, **labels)

    def rail_counter(self, name, kind):
        """One of Tensorrail's, over this server's rails of that kind. It lags by up to a second."""
        return sum(
            sample.value
            for file in self.folder.glob("*.prom")
            for family in text_string_to_metric_families(file.read_text())
            for sample in family.samples
            if sample.name == f"tensorrail_rail_{name}" and sample.labels["rail"].startswith(kind)
        )
