# SPDX-License-Identifier: Apache-2.0
"""Fixtures that the package's tests share."""

import subprocess

import pytest
from support import PATIENCE, RAILS, SOFTNIC, Other

import tensorrail as trl
from tensorrail import weights


def nic_bytes():
    return int(subprocess.check_output([SOFTNIC, "ctl", "get", "bytes"]))


@pytest.fixture(autouse=True)
def through_the_nic(request):
    mark = SOFTNIC and request.node.get_closest_marker("carries")
    before = mark and nic_bytes()
    yield
    if mark:
        assert nic_bytes() - before >= mark.args[0], "the data went some other way"


@pytest.fixture(scope="session")
def other():
    """A second process. Its node, state.node, is new for each test that asks for `peer`."""
    process = Other()
    yield process
    process.close()


@pytest.fixture
def rails():
    return RAILS[0]


@pytest.fixture
def node(rails):
    with trl.Node(rails=rails, settings={"timeout": PATIENCE}) as opened:
        yield opened


@pytest.fixture
def peer(node, other, rails):
    return node.connect(other.open(rails=rails, settings={"timeout": PATIENCE}))


@pytest.fixture
def ranks(node, other):
    """Peers for two nodes of the other process, which knows them as state.ranks."""
    other.open()

    @other
    def addresses(there):
        there.ranks = [there.node, trl.Node()]
        return [rank.address for rank in there.ranks]

    yield [node.connect(address) for address in addresses]
    other(lambda there: there.ranks[1].close())


@pytest.fixture
def publish(other):
    def publish(rank, state, version=1, **options):
        options = {"job": "first"} | options
        other(lambda there: weights.publish(there.ranks[rank], state, version=version, **options))

    return publish
