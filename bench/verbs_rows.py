# SPDX-License-Identifier: Apache-2.0
"""The verbs rail beside perftest, in one boot of the Soft-RoCE guest."""

import atexit
import contextlib
import functools
import re
import shutil
import tempfile
import time
from pathlib import Path

from suite.model import CannotRun, Contender, Figures, Measure, Metric, Row, Target
from suite.process import BUILD, ROOT, TIMEOUT, Child, Outcome, figures_of, first_line

SIZE = 65536
OPS_PER_S = 1200  # about what the emulator manages; perftest takes a count
OPS_MIN = 256
GUEST_LIFE = 3600
MEGABYTES = Metric("gbytes_per_s", "MB/s", 1e3)


@functools.cache
def boot() -> tuple[Child, Path]:
    """The guest, which lasts until this process exits, and the folder that it watches."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    guest = [ROOT / "tests/rdma-vm", ROOT / "bench/verbs/guest", BUILD / "tensorrail"]
    variables = {"RDMA_VM_TIMEOUT": str(GUEST_LIFE), "TMPDIR": str(folder)}
    child = Child(["env", "--chdir", folder, *guest], variables, GUEST_LIFE)
    return stack.enter_context(child), folder


def in_guest(job: str) -> str:
    guest, folder = boot()
    if guest.process.returncode is not None:
        raise CannotRun("the guest has stopped")
    (folder / "next").write_text(job + "\n")
    (folder / "next").rename(folder / "job")
    deadline = time.monotonic() + 2 * TIMEOUT
    while not (folder / "done").exists():
        if guest.has_ended() or time.monotonic() > deadline:
            guest.kill()
            try:
                guest.finish()
            except CannotRun as error:
                # The first boot downloads a kernel, which the benchmarks' namespace cannot.
                raise CannotRun(f"{error}; see whether `tests/rdma-vm true` works") from None
        time.sleep(0.05)
    output = (folder / "done").read_text(errors="replace")
    (folder / "done").unlink()
    return output


def failure(output: str) -> CannotRun:
    return CannotRun((output.strip().splitlines() or ["it printed nothing"])[-1])


def tensorrail(op: str) -> Measure:
    def measure(seconds: float) -> Figures:
        output = in_guest(f"tensorrail --op {op} --size {SIZE} --seconds {seconds:f}")
        try:
            return figures_of(Outcome(output, cores=0, peak_bytes=0))
        except CannotRun:
            raise failure(output) from None

    return measure


def perftest(program: str, options: str) -> Measure:
    def measure(seconds: float) -> Figures:
        if not shutil.which(program):
            raise CannotRun(f"{program} is missing; install the package perftest")
        count = max(round(seconds * OPS_PER_S), OPS_MIN)
        output = in_guest(f"perftest {program} -x 1 -F -N -s {SIZE} -n {count} {options}")
        line = re.search(rf"^ *{SIZE}\s+{count}\s+\S+\s+([\d.]+)", output, re.MULTILINE)
        if not line:
            raise failure(output)
        return {"gbytes_per_s": float(line[1]) * 2**20 / 1e9}  # its MB are MiB

    return measure


def row(op: str, *tunings: str) -> Row:
    program = f"ib_{op}_bw"
    settings = {options or "defaults": perftest(program, options) for options in ("", *tunings)}
    # It prints its version and then fails.
    version = first_line("sh", "-c", f"{program} --version || command -v {program}")
    return Row(
        f"verbs/{op}",
        f"Soft-RoCE, 64 KiB {op}s",
        MEGABYTES,
        [
            Contender("Tensorrail", "tensorrail", {f"--op {op} --size 64K": tensorrail(op)}),
            Contender(program, "peer", settings, version),
        ],
        [Target("Tensorrail", [program], 0.9)],
        note="In a QEMU guest with two emulated CPUs. This measures the emulator, and no NIC.",
    )


ROWS = [row("write"), row("read", "--outs 4")]
