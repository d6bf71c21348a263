# SPDX-License-Identifier: Apache-2.0
"""Being a good guest: signals, threads, forks and the exit."""

import concurrent.futures
import gc
import os
import pickle
import re
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from support import eventually, run_script

import tensorrail as trl


def assert_quiet(result, output=""):
    assert (result.returncode, result.stderr, result.stdout) == (0, "", output)


def assert_only_warned(result, output=""):
    """Of the ops that the script leaves to fail."""
    result.stderr = re.sub(r"(?m)^tensorrail: WARNING: .*\n", "", result.stderr)
    assert_quiet(result, output)


def test_no_framework_is_imported():
    source = """
        import sys, tensorrail as trl
        with trl.Node() as node:
            node.send("key", b"value")
            node.recv("key").wait()
        print({"numpy", "torch", "cupy", "jax", "ray", "asyncio", "pickle"} & sys.modules.keys())
    """
    assert_quiet(run_script(source), "set()\n")


def test_every_wait_answers_ctrl_c(other):
    source = """
        import math, os, signal, sys, threading, tensorrail as trl
        signal.signal(signal.SIGINT, signal.default_int_handler)
        node, unstarted = trl.Node(), trl.Node(start=False)
        op = node.connect(sys.argv[1]).recv("never", timeout=math.inf)
        spec = {"a": [node.address.split("/")[0]], "b": [unstarted.address.split("/")[0]]}
        cluster = trl.Cluster(spec, task="a")
        cluster.open(listen="127.0.0.1:0", secret="a secret of this test alone")
        for wait in (op.wait, node.accept, node.next_notification,
                     lambda: node.connect(unstarted.address, math.inf),
                     lambda: cluster.connect("b", 0, math.inf)):
            try:
                # The timer's thread can run only if the wait lets go of the GIL.
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
                wait()
            except KeyboardInterrupt:
                print(op.done())
    """
    assert_only_warned(run_script(source, other.open()), "False\n" * 5)


@pytest.mark.parametrize("ending", ["pass", "sys.exit(0)", "os._exit(0)"])
def test_exit_with_everything_busy(ending):
    source = f"""
        import asyncio, contextlib, os, sys, threading, time, tensorrail as trl
        server, client = trl.Node(), trl.Node()
        began = threading.Semaphore(0)
        async def parked(call):
            began.release()
            await asyncio.sleep(1000)
        server.serve("parked", parked)
        server.serve("stuck", lambda call: began.release() or call.wait_cancelled() and None)
        server.serve("echo", lambda call: trl.Reply(b"", call.attachments))
        peer = client.connect(server.address)
        def flood():
            with contextlib.suppress(trl.Error):
                while True:
                    peer.call("echo", b"", [bytes(100_000)]).wait()
                    began.release()
        def listen():
            with contextlib.suppress(trl.Error):
                server.next_notification()
        peer.call("parked"), peer.call("stuck"), server.send("key", bytes(1 << 20))
        began.acquire(), began.acquire()
        for work in flood, flood, listen:
            threading.Thread(target=work, daemon=True).start()
        began.acquire()
        capsule = server.alloc(100).__dlpack__()
        grant = server.register(bytearray(100)).grant(lifetime=100)
        {ending}
    """
    assert_only_warned(run_script(source))


def test_the_exit_gives_handlers_a_moment_but_does_not_hang_on_one():
    source = """
        import threading, time, tensorrail as trl
        began = threading.Semaphore(0)
        def busy(call):
            began.release()
            call.wait_cancelled()
            time.sleep(0.2)
            print("finished")
        with trl.Node() as node:
            node.serve("busy", busy)
            node.serve("stuck", lambda call: began.release() or time.sleep(1000))
            peer = node.connect(node.address)
            peer.call("busy"), peer.call("stuck")
            began.acquire(), began.acquire()
    """
    assert_only_warned(run_script(source), "finished\n")


@pytest.mark.carries(len(b"child" + b"parent"))
def test_a_forked_child_leaves_the_parents_node_alone(other):
    source = """
        import os, sys, warnings, tensorrail as trl
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
        node = trl.Node()
        node.serve("echo", lambda call: call.body)
        peer = node.connect(sys.argv[1])
        region = node.register(bytearray(8))
        grant, op = region.grant(), node.recv("key")
        if not os.fork():
            for use in op.wait, region.grant, node.accept, lambda: peer.notify(b""):
                try:
                    use()
                except trl.ForkedError:
                    print("forked", flush=True)
            grant.revoke(), region.release(), peer.close(), node.close()
            print(trl.Node().connect(node.address).call("echo", b"child").wait().body)
            sys.exit()
        assert os.wait()[1] == 0
        node.send("key", b"parent")
        peer.notify(b"").wait()
        trl.Node().connect(node.address).read(bytearray(8), grant.ticket).wait()
        print(bytes(op.wait()))
    """
    assert_quiet(run_script(source, other.open()), "forked\n" * 4 + "b'child'\nb'parent'\n")


def test_closing_under_busy_threads(node, peer, other):
    @other
    def ticket(state):
        state.node.serve("echo", lambda call: trl.Reply(b"", call.attachments))
        return state.node.register(np.arange(20_000)).grant().ticket

    rounds = []

    def work():
        while True:
            with node.register(np.zeros(20_000, np.int64)) as region:
                peer.read(region, ticket).wait()
                got = peer.call("echo", attachments=[region]).wait().attachments[0]
            assert np.asarray(got)[-1] == 19_999
            rounds.append(None)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        workers = [pool.submit(work) for _ in range(4)]
        eventually(lambda: len(rounds) > 200 or any(worker.done() for worker in workers))
        for closer in [pool.submit(node.close) for _ in range(2)]:
            closer.result()
    assert {type(worker.exception()) for worker in workers} <= {trl.StoppedError}
    for use in node.stats, node.accept, lambda: node.send("k", b""), lambda: peer.call("echo"):
        with pytest.raises(trl.StoppedError):
            use()


def test_closing_one_node_does_not_stop_the_clean_up_of_another():
    source = """
        import array, time, weakref, tensorrail as trl
        node, doomed = trl.Node(), trl.Node(rails="tcp", start=False)
        time.sleep(1.2)  # the reaper falls asleep
        values = array.array("b", bytes(10))
        tensor = weakref.ref(values)
        node.send("unclaimed", values, timeout=0.1)
        doomed.close()
        del values
        while tensor():
            time.sleep(0.01)
    """
    assert_only_warned(run_script(source))


def test_nothing_leaks(other):
    address = other.open()
    other(lambda state: state.node.serve("echo", lambda call: trl.Reply(b"", call.attachments)))

    def live():
        with trl.Node() as node:
            node.serve("unused", lambda call: node.address.encode())
            peer = node.connect(address)
            for _ in range(50):
                got = peer.call("echo", attachments=[np.ones(2000)]).wait().attachments[0]
                node.send("key", np.from_dlpack(got))
                node.register(node.recv("key").wait()).grant()
                with pytest.raises(trl.InvalidError):
                    peer.write(got, b"no ticket", [(0, 0, 1)])
        return weakref.ref(node)

    def census():
        gc.collect()
        maps = Path("/proc/self/maps").read_text()
        return len(os.listdir("/proc/self/fd")), threading.active_count(), maps.count("memfd:")

    first = live()
    eventually(lambda: census() and first() is None)
    before, blocks = census(), sys.getallocatedblocks()
    nodes = [live() for _ in range(10)]
    eventually(lambda: all(now <= then for now, then in zip(census(), before, strict=True)))
    eventually(lambda: census() and not any(node() for node in nodes))
    assert sys.getallocatedblocks() - blocks < 400


def test_errors_cross_between_processes_and_handles_do_not(node):
    error = pickle.loads(pickle.dumps(trl.RemoteError("text", code=7)))
    assert (type(error), str(error), error.code) == (trl.RemoteError, "text", 7)
    for handle in node, node.alloc(1), node.register(b"x"):
        with pytest.raises(TypeError, match="pickle"):
            pickle.dumps(handle)
    assert node.address.split("/")[1] not in repr(node)
