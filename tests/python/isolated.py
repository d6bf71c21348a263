# SPDX-License-Identifier: Apache-2.0
"""Runs a job in its own namespaces: it sees only loopback, and none of its processes outlive it."""

import os
import subprocess
import sys

import pytest

UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
SECOND_ADDRESS = "10.77.0.1"  # on loopback too
SET_UP = f'ip link set lo up && ip address add {SECOND_ADDRESS}/32 dev lo && "$@"'


def run_isolated(*arguments: object, **variables: str) -> str:
    """Runs Python, which must succeed, and returns its output."""
    prefix = [*UNSHARE, "sh", "-c", SET_UP, "sh"]
    trial = subprocess.run([*prefix, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"no network namespace: {trial.stderr.strip()}")
    inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    done = subprocess.run(
        [*prefix, sys.executable, *map(str, arguments)],
        env=inherited | {"OMP_NUM_THREADS": "1"} | variables,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, f"{done.stdout}\n{done.stderr}"
    return done.stdout
