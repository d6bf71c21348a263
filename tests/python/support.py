# SPDX-License-Identifier: Apache-2.0
"""A second process that runs the functions that a test hands it."""

import contextlib
import dis
import importlib
import marshal
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time
import traceback
import types

import tensorrail as trl

PATIENCE = 60  # seconds; only a failure waits this long

SOFTNIC = os.environ.get("TRL_SOFTNIC")  # the program, if the tests run under it
RAILS = ["verbs:mlx5_0:1"] if SOFTNIC else ["shm", "tcp"]


def _names_in(code):
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _pack(function):
    """A nested function, with the modules, constants and helpers that it names."""
    modules, values, helpers = {"__builtins__": "builtins"}, {}, {}
    for name in set(_names_in(function.__code__)) & function.__globals__.keys():
        value = function.__globals__[name]
        if isinstance(value, types.ModuleType):
            modules[name] = value.__name__
        elif isinstance(value, types.FunctionType) and value.__module__ == function.__module__:
            helpers[name] = _pack(value)
        else:
            values[name] = value
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return marshal.dumps(function.__code__), modules, values, helpers, cells


def _unpack(code, modules, values, helpers, cells):
    names = {name: importlib.import_module(module) for name, module in modules.items()}
    names |= values | {name: _unpack(*helper) for name, helper in helpers.items()}
    closure = tuple(map(types.CellType, cells))
    return types.FunctionType(marshal.loads(code), names, closure=closure)


def _serve(pipe):
    state = types.SimpleNamespace()
    while True:
        try:
            packed = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((_unpack(*packed)(state), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))


class Other:
    """other(function) runs function(state) over there, so as a decorator it leaves the result."""

    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def __call__(self, function):
        self._pipe.send(_pack(function))
        assert self._pipe.poll(2 * PATIENCE), "the other process is stuck"
        result, failure = self._pipe.recv()
        assert not failure, f"in the other process:\n{failure}"
        return result

    def open(self, **options):
        """Clears the state, gives it a new node, and returns that node's address."""

        def reopen(state):
            if hasattr(state, "node"):
                state.node.close()
            vars(state).clear()
            state.node = trl.Node(**options)
            return state.node.address

        return self(reopen)

    @contextlib.contextmanager
    def paused(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
            yield
        finally:
            os.kill(self.process.pid, signal.SIGCONT)

    def close(self):
        self._pipe.close()
        self.process.join(PATIENCE)
        self.process.kill()


def eventually(condition):
    until = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < until, "it never happened"
        time.sleep(0.005)


def run_script(source, *arguments, **options):
    command = [sys.executable, "-X", "dev", "-c", textwrap.dedent(source), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE, **options)
