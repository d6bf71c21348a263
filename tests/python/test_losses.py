# SPDX-License-Identifier: Apache-2.0
"""What was reported as sent arrives, or somebody is told."""

import os
import subprocess
import sys
import textwrap

import pytest
from support import PATIENCE, run_script

COUNT = 200
WORKER = f"""
    import multiprocessing, os, signal, sys, threading, tensorrail as trl

    def send(address):
        global node
        node = trl.Node()
        node.send("unclaimed", b"value")
        channel = node.connect(address).channel(1)
        for i in range({COUNT}):
            channel.send(bytes([i])).wait()
        globals()["channel"] = channel

    def send_last(address):
        threading.main_thread().join()
        send(address)

    def work(address, ending):
        if ending == "thread":
            trl.Node()
        if "thread" in ending:
            threading.Thread(target=send_last, args=(address,)).start()
            return
        send(address)
        if ending == "exit":
            sys.exit(0)
        if ending == "terminate":
            os.kill(os.getpid(), signal.SIGTERM)

    if __name__ == "__main__":
        context = multiprocessing.get_context(sys.argv[1])
        worker = context.Process(target=work, args=sys.argv[2:])
        worker.start()
        worker.join()
        sys.exit(worker.exitcode)
"""


def run_worker(node, tmp_path, method, ending):
    """And checks that all of its messages arrive."""
    script = tmp_path / "worker.py"
    script.write_text(textwrap.dedent(WORKER))
    command = [sys.executable, script, method, node.address, ending]
    result = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
    channel, out = node.accept(PATIENCE).channel(1), bytearray(1)
    for i in range(COUNT):
        channel.recv(out).wait()
        assert out[0] == i
    return result


@pytest.mark.parametrize(
    ("method", "ending"),
    [
        ("fork", "return"),
        ("fork", "exit"),
        ("fork", "thread"),
        ("fork", "late thread"),
        ("forkserver", "return"),
        ("spawn", "return"),
    ],
)
def test_a_workers_end_closes_its_nodes(node, tmp_path, method, ending):
    result = run_worker(node, tmp_path, method, ending)
    assert (result.returncode, result.stderr.count("nothing read its result")) == (0, 1)


@pytest.mark.parametrize("rails", ["shm", "tcp"])
def test_messages_that_were_waited_for_have_left_before_a_pool_terminates(node, tmp_path):
    assert run_worker(node, tmp_path, "fork", "terminate").returncode


def warnings_of(source, **variables):
    preamble = """
        import contextlib, logging, time, tensorrail as trl
        node = trl.Node()
        def end(op):
            while not op.done():
                time.sleep(0.001)
            return op
    """
    result = run_script(preamble + source, env=os.environ | variables)
    assert result.returncode == 0, result.stderr
    return result.stderr.splitlines()


def test_each_failure_that_nothing_reads_is_printed_once():
    lines = warnings_of("""
        end(node.send("dropped", b"x", timeout=0))
        kept = end(node.send("kept", b"x", timeout=0))
        node.send("cancelled", b"x").cancel()
        with contextlib.suppress(trl.DeadlineError):
            node.send("read", b"x", timeout=0).wait()
        node.connect(node.address).channel().recv(bytearray(1))
    """)
    assert len(lines) == 2
    for line, key in zip(lines, ['"dropped"', '"kept"'], strict=True):
        assert line.startswith("tensorrail: WARNING: an op failed")
        assert key in line


@pytest.mark.parametrize(
    ("setup", "variables", "starts"),
    [
        ("logging.basicConfig()", {}, ["WARNING:tensorrail:"]),
        ("pass", {"TENSORRAIL_LOG": "warn"}, ["tensorrail: WARNING:"]),
        ("pass", {"TENSORRAIL_LOG": "off"}, []),
    ],
)
def test_a_warning_goes_where_the_program_sends_its_log(setup, variables, starts):
    lines = warnings_of(f"\n        {setup}; node.send('key', b'x')", **variables)
    assert len(lines) == len(starts)
    assert all(map(str.startswith, lines, starts))


def test_a_value_that_an_abandoned_receive_takes_is_reported():
    lines = warnings_of("""
        with contextlib.suppress(trl.PendingError):
            node.recv("lost", out=bytearray(1)).wait(0)
        node.send("lost", b"x").wait()
        again = node.recv("kept", out=bytearray(1))
        with contextlib.suppress(trl.PendingError):
            again.wait(0)
        node.send("kept", b"x").wait()
        again.wait()
    """)
    assert len(lines) == 1
    assert "a receive took a value" in lines[0]


GATHER = """
        import asyncio
        async def main(late, again, **options):
            node.send("early", b"x")
            ops = [end(node.recv("early")), node.recv("during", out=bytearray(1))]
            ops.append(node.recv_many(["part", "last"]))
            node.send("part", b"x").wait()
            loop, task = asyncio.get_running_loop(), asyncio.current_task()
            def finish():
                node.send("last", b"x").wait()
                end(ops[2])
                loop.call_soon(task.cancel)  # after the gather has its result, before the task runs
            loop.call_soon(lambda: node.send("during", b"x").wait())
            loop.call_later(0.02, finish if late else task.cancel)
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.gather(*ops, **options)
                raise AssertionError("it was not cancelled")
            for op in ops if again else ():
                with contextlib.suppress(trl.CancelledError):
                    op.wait()
"""


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        ("late=False, again=False", 3),
        ("late=False, again=False, return_exceptions=True", 3),
        ("late=True, again=False", 3),
        ("late=False, again=True", 0),
    ],
)
def test_the_values_that_a_cancelled_gather_drops_are_reported(arguments, count):
    lines = warnings_of(f"{GATHER}        asyncio.run(main({arguments}), debug=False)")
    assert ["a receive took a value" in line for line in lines] == [True] * count


def test_a_value_that_a_failed_gather_drops_is_reported():
    (line,) = warnings_of("""
        import asyncio
        async def main():
            ops = node.recv("key"), node.recv("never", timeout=0.02)
            node.send("key", b"x").wait()
            with contextlib.suppress(trl.DeadlineError):
                await asyncio.gather(*ops)
        asyncio.run(main(), debug=False)
    """)
    assert "a receive took a value" in line


def test_values_that_asyncio_delivers_are_not_reported():
    assert not warnings_of("""
        import asyncio
        async def main():
            for key in "abcde":
                node.send(key, b"x")
            await asyncio.gather(node.recv("a"), node.recv("b"))
            await asyncio.wait_for(node.recv("c"), 60)
            await asyncio.wait([node.recv("d", out=bytearray(1))])
            trl.wait([node.recv("e", out=bytearray(1))])
        asyncio.run(main(), debug=False)
    """)


def test_a_flood_of_warnings_is_counted():
    lines = warnings_of("""
        ops = [node.send("key", b"x", timeout=0) for _ in range(5000)]
        list(map(end, ops))
        del ops
    """)
    counts = [int(line.split()[2]) if "too fast" in line else 1 for line in lines]
    assert sum(counts) == 5000


def test_messages_that_a_close_leaves_undelivered_are_printed_once():
    lines = warnings_of("""
        import os, signal, subprocess, sys
        child = "import tensorrail as trl; print(trl.Node().address, flush=True); input()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", child], **pipes) as process:
            with trl.Node(settings={"linger": 0.01}) as sender:
                channel = sender.connect(process.stdout.readline().strip()).channel()
                process.send_signal(signal.SIGSTOP)
                os.waitid(os.P_PID, process.pid, os.WSTOPPED)
                channel.send(b"x").wait()
            process.kill()
    """)
    assert len(lines) == 1
    assert "messages that were sent may be lost" in lines[0]


def test_a_step_may_end_before_the_receipt_of_its_value_comes():
    result = run_script("""
        import tensorrail as trl

        with trl.Node() as node, trl.Node() as other:
            peer = other.connect(node.address)
            for step in range(20):
                node.send("key", b"value", step=step)
                peer.recv("key", step=step).wait()
                node.end_step(step)
    """)
    assert (result.returncode, result.stderr) == (0, "")


def test_an_abort_warns_once():
    (line,) = warnings_of("""
        ops = [node.send("key", b"x", step=1) for _ in range(9)] + [node.recv("other", step=1)]
        node.abort_step(1, "on purpose")
    """)
    assert "nobody received 9 of a step's values: step 1 was aborted: on purpose" in line


def test_a_send_that_comes_after_its_step_is_reported():
    (line,) = warnings_of("""
        node.end_step(1)
        node.send("key", b"x", step=1)
    """)
    assert "step 1 has ended" in line
