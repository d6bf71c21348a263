# SPDX-License-Identifier: Apache-2.0
"""Several workers: what the trainer learns of them, and how they share."""

import gc
import math
import os
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from matrix import MATRIX
from support import PATIENCE, Other, eventually

import tensorrail as trl
from tensorrail import weights


def test_the_trainer_learns_who_has_what(node, other):
    def pull(label):
        @other
        def _(there):
            weights.pull(there.peer, {"w": np.zeros(2)}, label=label)

    address, _ = node.address, other.open()
    other(lambda there: setattr(there, "peer", there.node.connect(address)))
    weights.publish(node, {"w": np.ones(2)}, version=1)
    assert weights.workers(node) == []
    pull("old")
    weights.publish(node, {"w": np.ones(2)}, version=2)
    pull(None)
    (peer,) = node.peers()
    old, new = sorted(weights.workers(node), key=lambda worker: worker.version)
    assert (old.label, old.peer_id, old.version, new.version) == ("old", peer.id, 1, 2)
    assert new.label.endswith(f":{other.process.pid}")
    weights.wait_for_workers(node, 2, version=1)
    with pytest.raises(trl.DeadlineError):
        weights.wait_for_workers(node, 2, version=2, timeout=0.05)
    other.open()
    eventually(lambda: not weights.workers(node))


@pytest.mark.parametrize("frozen", [True, False])
def test_no_worker_stalls_the_trainer(node, other, frozen):
    """It holds both snapshots. If it is not frozen, it does so for ever."""

    def advance(version):
        state["w"][:] = version
        weights.publish(node, state, version=version, timeout=math.inf)

    state, address = {"w": MATRIX.copy()}, node.address
    other.open()
    other(lambda there: vars(there).update(peer=there.node.connect(address), held=[]))
    for version in 1, 2:
        advance(version)
        other(lambda there: there.held.append(weights.open(there.peer)))
    os.kill(other.process.pid, signal.SIGSTOP if frozen else signal.SIGCONT)
    try:
        for version in 3, 4, 5:
            advance(version)
            assert weights.pull(node.connect(address), state, wait=0).version == version
        weights.withdraw(node)
        advance(1)
        assert weights.pull(node.connect(address), state, wait=0).version == 1
    finally:
        os.kill(other.process.pid, signal.SIGCONT)
        other.open()


def test_pullers_that_share_spare_the_publisher(node):
    model = {str(i): np.random.default_rng(i).random(1 << 19) for i in range(8)}
    model["small"] = np.arange(3.0)
    address, processes = node.address, [Other() for _ in range(3)]

    def pull(there):
        target = {str(i): np.zeros(1 << 19) for i in range(8)} | {"small": np.zeros(3)}
        with trl.Node() as own:
            peer = own.connect(address)
            threading.Timer(0.1, peer.notify, [b"waiting"]).start()
            got = weights.pull(peer, target, share=True)
        return got, {name: array.sum() for name, array in target.items()}

    try:
        with ThreadPoolExecutor() as pool:
            pulls = [pool.submit(process, pull) for process in processes]
            for _ in processes:
                node.next_notification(PATIENCE)
            weights.publish(node, model, version=1)
    finally:
        for process in processes:
            process.close()
    for got, sums in (pull.result() for pull in pulls):
        assert sums == {name: array.sum() for name, array in model.items()}
        assert got.size == sum(array.nbytes for array in model.values())
    assert sum(pull.result()[0].shared for pull in pulls) > 0


def test_a_sharer_that_other_hosts_cannot_reach_is_told(ranks, publish):
    publish(0, {"w": MATRIX})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        weights.pull(ranks[0], {"w": np.zeros_like(MATRIX)}, share=True)
    ranks[0]._address = "trainer.example:7000/token"  # as if it had dialled that
    with pytest.warns(RuntimeWarning, match="listen="):
        weights.pull(ranks[0], model := {"w": np.zeros_like(MATRIX)}, share=True)
    assert np.array_equal(model["w"], MATRIX)


def test_two_threads_leave_the_garbage_collector_on(node, monkeypatch):
    def another_thread_ends_its_pause():
        gc.enable()
        return False

    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", another_thread_ends_its_pause)
        weights.publish(node, {"w": MATRIX}, version=1)
    assert gc.isenabled()
