# SPDX-License-Identifier: Apache-2.0
"""TRL_NIXL_SITES names the folders with NIXL's wheels; tests/nixl/run installs them."""

import os
import subprocess

import pytest
from agents import GPUS, SITES, Agent


def pytest_runtest_setup():
    if not SITES:
        pytest.skip("TRL_NIXL_SITES names no NIXL; run `tests/run nixl`")


@pytest.fixture(scope="session")
def idle():
    """Processes that earlier tests are done with, since a new one takes long to start."""
    for site in SITES:
        done = site.manage("install")
        assert done.returncode == 0, done.stderr
    agents = []
    yield agents
    for agent in agents:
        agent.kill()


@pytest.fixture
def site():
    return SITES[-1]


@pytest.fixture(params=SITES, ids=lambda site: site.release)
def each_site(request):
    return request.param


@pytest.fixture(params=os.environ.get("TRL_NIXL_RAILS", "shm tcp").split())
def rails(request):
    return request.param


@pytest.fixture(params=["cpu", "emulated", *GPUS])
def device(request):
    return request.param


@pytest.fixture
def spawn(idle, site, request):
    """Gives a process that has no agent yet."""
    agents = []

    def spawn(site=site, prefix=()):
        ready = [agent for agent in idle if agent.site == site and not prefix]
        if ready:
            idle.remove(ready[0])
        agents.append(ready[0] if ready else Agent(site, prefix))
        return agents[-1]

    failures = request.session.testsfailed
    yield spawn
    for agent in agents:
        print(f"---- {agent.name}\n{agent.log}")
        if agent.reusable and request.session.testsfailed == failures:
            agent.clear()
            idle.append(agent)
        else:
            agent.kill()


@pytest.fixture
def start(spawn, site):
    def start(name, rails, site=site, **params):
        agent = spawn(site)
        agent.name = name
        assert agent.open(name, {"listen": "127.0.0.1:0", "rails": rails} | params) is None
        return agent

    return start


@pytest.fixture
def unshare():
    """The command that starts another in a network namespace of its own."""
    command = ["unshare", "--map-root-user", "--net"]
    trial = subprocess.run([*command, "ip", "link"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"no network namespace: {trial.stderr.strip()}")
    return command
