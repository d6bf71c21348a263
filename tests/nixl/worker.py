# SPDX-License-Identifier: Apache-2.0
"""A process with one NIXL agent. It runs the methods of Worker that come on its stdin."""

import ctypes
import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np

PATIENCE = 60  # seconds; only a failure waits this long


class Memory:
    def __init__(self, size, device):
        self.size, self.region = size, None
        if device == "cpu":
            self.array = np.zeros(size, np.uint8)
            self.address = self.array.ctypes.data
            return
        import tensorrail as trl

        self.node = trl.Node(rails="shm")
        tensor = self.node.alloc(size, device=device)
        self.address, self.region = tensor.address, self.node.register(tensor)
        self.store(bytes(size))

    def store(self, data):
        if self.region:
            self.region.store(data)
        else:
            self.array[: len(data)] = np.frombuffer(data, np.uint8)

    def load(self):
        return self.region.load() if self.region else self.array.tobytes()


def outcome(call, *arguments):
    """What NIXL returned, or the status that it raised, such as REMOTE_DISCONNECT."""
    try:
        return call(*arguments)
    except Exception as error:
        if not str(error).startswith("NIXL_ERR_"):
            raise
        return str(error).removeprefix("NIXL_ERR_")


class Worker:
    def __init__(self, package):
        self.api = importlib.import_module(f"{package}._api")
        self.agent, self.memories, self.handles, self.lists = None, [], [], []

    def open(self, name, params, backend="TENSORRAIL"):
        config = self.api.nixl_agent_config(backends=[], capture_telemetry=True)
        self.agent = self.api.nixl_agent(name, config)
        return outcome(self.agent.create_backend, backend, params)

    def reopen(self, params):
        """A new agent of the same name, beside the same memory."""
        name, self.agent = self.agent.name, None
        gc.collect()
        assert self.open(name, params) is None

    def close(self):
        for kept in (self.handles, self.lists):
            kept.clear()
        self.agent = None
        gc.collect()
        self.memories.clear()

    def nixl(self, method, *arguments):
        return outcome(getattr(self.agent, method), *arguments)

    def shell(self, command):
        subprocess.run(command, shell=True, check=True)

    def descriptors(self):
        return len(os.listdir("/proc/self/fd"))

    def register(self, address, size, label):
        error = outcome(self.agent.register_memory, [(address, size, 0, "")], label)
        return error if isinstance(error, str) else None

    def deregister(self, address, size, label):
        self.agent.deregister_memory(self.agent.get_reg_descs([(address, size, 0, "")], label))

    def allocate(self, size, device):
        self.memories.append(Memory(size, device))
        return self.memories[-1].address

    def _memory(self, address):
        return next(memory for memory in self.memories if memory.address == address)

    def store(self, address, data):
        self._memory(address).store(data)

    def load(self, address):
        return self._memory(address).load()

    def stop_once_written(self, address):
        def watch(byte):
            while not byte.value:
                time.sleep(1e-4)
            os.kill(os.getpid(), signal.SIGSTOP)

        threading.Thread(target=watch, args=[ctypes.c_uint8.from_address(address)]).start()

    def _descs(self, label, rows):
        return self.agent.get_xfer_descs([(address, size, 0) for address, size in rows], label)

    def _keep(self, kept, made):
        if isinstance(made, str):
            return made
        kept.append(made)
        return len(kept) - 1

    def prepare(self, direction, local, remote, name, message=b""):
        """Each side is a label and rows of address and size. Returns a handle or a status."""
        sides = self._descs(*local), self._descs(*remote)
        made = outcome(self.agent.initialize_xfer, direction, *sides, name, message)
        return self._keep(self.handles, made)

    def prepare_list(self, name, side):
        return self._keep(self.lists, self.agent.prep_xfer_dlist(name, self._descs(*side)))

    def choose(self, direction, local, here, remote, there):
        lists = self.lists[local], here, self.lists[remote], there
        return self._keep(self.handles, outcome(self.agent.make_prepped_xfer, direction, *lists))

    def post(self, handle, message=b""):
        return outcome(self.agent.transfer, self.handles[handle], message)

    def state(self, handle):
        return outcome(self.agent.check_xfer_state, self.handles[handle])

    def _wait(self, handle):
        until = time.monotonic() + PATIENCE
        while (state := outcome(self.agent.check_xfer_state, handle)) == "PROC":
            assert time.monotonic() < until, "the transfer never ended"
            time.sleep(2e-4)
        return state

    def wait(self, handle):
        return self._wait(self.handles[handle])

    def run(self, handle, message=b""):
        state = self.post(handle, message)
        return self.wait(handle) if state == "PROC" else state

    def start_repeating(self, handle):
        def repeat():
            while (state := self.run(handle)) == "DONE":
                pass
            return state

        self.repeating = ThreadPoolExecutor(1).submit(repeat)

    def finish_repeating(self):
        return self.repeating.result(PATIENCE)

    def cost(self, handle):
        return outcome(self.agent.estimate_xfer_cost, self.handles[handle])

    def bytes_moved(self, handle):
        return self.agent.get_xfer_telemetry(self.handles[handle]).totalBytes

    def release(self, handle):
        self.handles[handle].release()

    def notifications(self, count):
        """Waits for at least so many, and returns them by sender."""
        got, until = {}, time.monotonic() + PATIENCE
        while True:
            for sender, messages in self.agent.get_new_notifs().items():
                got.setdefault(sender, []).extend(messages)
            if sum(map(len, got.values())) >= count or time.monotonic() > until:
                return got
            time.sleep(1e-3)

    def write_from_threads(self, name, jobs, rounds):
        """A thread for each pair of sides writes it, while this one notifies and polls."""

        def repeat(job):
            sides = [self._descs(*side) for side in job]
            for turn in range(rounds):
                handle = self.agent.initialize_xfer("WRITE", *sides, name, b"done")
                self.agent.transfer(handle)
                assert self._wait(handle) == "DONE"
                if turn % 3 == 0:
                    self.agent.transfer(handle, b"cancelled")
                handle.release()
            handle = self.agent.initialize_xfer("WRITE", *sides, name)
            self.agent.transfer(handle)
            assert self._wait(handle) == "DONE"

        with ThreadPoolExecutor(len(jobs)) as pool:
            results = pool.map(repeat, jobs)
            for _ in range(rounds):
                self.agent.send_notif(name, b"beat")
                self.agent.get_new_notifs()
                time.sleep(2e-4)
            list(results)


def serve(package):
    # NIXL logs to stdout.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    worker = Worker(package)
    while sys.stdin.buffer.peek(1):
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = getattr(worker, method)(*arguments), None
        except Exception:
            reply = None, traceback.format_exc()
        pickle.dump(reply, replies)
        replies.flush()
    worker.close()


if __name__ == "__main__":
    serve(sys.argv[1])
