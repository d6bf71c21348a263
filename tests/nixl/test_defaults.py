# SPDX-License-Identifier: Apache-2.0
"""The backend with no parameters, in network namespaces, and with wrong ones."""

import pytest


def test_with_only_loopback_and_beside_ucx(spawn, unshare):
    one = spawn(prefix=unshare)
    one.shell("ip link set lo up")
    assert one.open("one", {}) is None
    one.name = "one"
    assert one.nixl("create_backend", "UCX") is None
    other = spawn(
        prefix=["nsenter", f"--target={one.process.pid}", "-U", "-n", "--preserve-credentials"]
    )
    assert other.open("other", one.nixl("get_plugin_params", "TENSORRAIL")) is None
    other.name = "other"
    here, there = one.buffer(), other.buffer(seed=1)
    one.meet(other)
    assert one.move("READ", here, there) == "DONE"
    assert here.holds(1)
    assert "fall back" not in one.log


def test_between_hosts_it_falls_back_to_tcp_and_says_why(spawn, unshare):
    one = spawn(prefix=unshare)
    one.shell("ip link set lo up")
    enter = ["nsenter", f"--target={one.process.pid}", "-U", "--preserve-credentials"]
    other = spawn(prefix=[*enter, "unshare", "--net"])
    other.shell("ip link set lo up")
    one.shell(f"ip link add cable type veth peer name cable netns {other.process.pid}")
    for host, agent in enumerate((one, other), 1):
        agent.shell(f"ip address add 10.77.0.{host}/24 dev cable && ip link set cable up")
    for agent, name in ((one, "one"), (other, "line\nbreak")):
        agent.shell("until ip link show cable | grep -q 'state UP'; do sleep 0.01; done")
        assert agent.open(name, {}) is None
        agent.name = name
    here, there = one.buffer(), other.buffer(seed=1)
    one.meet(other)
    for _ in range(2):
        assert one.move("READ", here, there) == "DONE"
    assert here.holds(1)
    (line,) = (line for line in one.log.splitlines() if "fall back" in line)
    assert "agent line?break fall back to tcp; shm: " in line
    assert "; verbs" in line


def test_staging_is_reported_once(start):
    one, other = (start(name, "shm", shm_ptrace="0") for name in ("one", "other"))
    here, there = one.buffer(), other.buffer(seed=1)
    one.meet(other)
    for _ in range(2):
        assert one.move("READ", here, there) == "DONE"
    (line,) = (line for line in one.log.splitlines() if "are staged on shm" in line)
    assert "shm_ptrace" in line


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"timeuot": "5s"}, "timeuot"),
        ({"timeout": "soon"}, "soon"),
        ({"rails": "pigeon"}, "pigeon"),
        ({"listen": "127.0.0.1:99999"}, "99999"),
    ],
)
def test_a_wrong_parameter_is_named(spawn, params, cause):
    one = spawn()
    assert one.open("one", {"listen": "127.0.0.1:0", "rails": "shm"} | params) == "BACKEND"
    (line,) = (line for line in one.log.splitlines() if "cannot start the backend" in line)
    assert cause in line


def test_unmapped_memory_and_damaged_metadata_are_refused(start):
    one, other = start("one", "shm"), start("other", "shm")
    assert one.register(4096, 4096, "DRAM") == "BACKEND"
    assert "not all mapped" in one.log
    here, there = one.buffer(), other.buffer(seed=1)
    metadata = other.nixl("get_agent_metadata")
    no_token = metadata.replace(b"/", b"?", 1)
    no_ticket = metadata[:-17] + bytes(16) + metadata[-1:]
    for damaged in (no_token, no_ticket):
        assert one.nixl("add_remote_agent", damaged) == "INVALID_PARAM"
    assert one.log.count("cannot load the metadata of agent other") == 2
    one.meet(other)
    assert one.move("READ", here, there) == "DONE"
