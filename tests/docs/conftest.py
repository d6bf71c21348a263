# SPDX-License-Identifier: Apache-2.0
"""The machine that a page's reader has: a folder with a model, the tools, and a few addresses."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from page import ROOT
from safetensors.numpy import save_file

BUILD = ROOT / "build"
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
# The shell stays as process 1, which ignores signals that a page's own processes would not.
HOSTS = ["sh", "-c", 'ip link set lo up && ip address add 10.0.0.1/24 dev lo && "$@"; exit', "sh"]


def furnish(folder):
    (folder / "my-model").mkdir(parents=True)
    (folder / "my-model/config.json").write_text('{"model_type": "example"}\n')
    layers = {f"layers.{i}.weight": np.full((256, 256), i, np.float32) for i in range(4)}
    save_file(layers, folder / "my-model/model.safetensors", {"format": "pt"})
    for name in "examples", "build", "tests", "scripts", "bench":
        (folder / name).symlink_to(ROOT / name)


def environment(home, scratch):
    (home / "tensorrail.pc").write_text(
        "Name: tensorrail\nDescription: the build tree\nVersion: 0\n"
        f"Cflags: -I{ROOT}/include\nLibs: -L{BUILD} -Wl,-rpath,{BUILD} -ltensorrail\n"
    )
    (home / "bin").mkdir()
    (home / "bin/tensorrail").symlink_to(BUILD / "tensorrail")
    (home / "bin/tensorrail-config").write_text('#!/bin/sh\nexec pkg-config "$@" tensorrail\n')
    (home / "bin/tensorrail-config").chmod(0o755)
    variables = {
        "HOME": home,
        "PATH": f"{home}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PKG_CONFIG_PATH": home,
        "PYTHONUNBUFFERED": 1,  # as at a terminal
        "OMP_NUM_THREADS": 1,
        "TMPDIR": scratch,
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_enable_worker_prestart": 0,
        "RAY_prestart_worker_first_driver": 0,
    }
    if path := os.environ.get("PYTHONPATH"):
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
    return {name: str(value) for name, value in variables.items()}


@pytest.fixture
def follow(tmp_path):
    """Follows a page in namespaces of its own, and gives what went wrong, or None."""
    trial = subprocess.run([*UNSHARE, *HOSTS, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"no network namespace: {trial.stderr.strip()}")

    def run(page):
        furnish(tmp_path / "work")
        profile = re.search(r"^<!-- softnic: (.+) -->$", page.read_text(), re.MULTILINE)
        nics = [BUILD / "softnic", "--profile", *profile[1].split(), "--"] if profile else []
        done = subprocess.run(
            [*UNSHARE, *HOSTS, *nics, sys.executable, Path(__file__).with_name("follow.py"), page],
            cwd=tmp_path / "work",
            env=environment(tmp_path, scratch),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        return f"status {done.returncode}: {done.stderr}" if done.returncode else None

    # Ray puts sockets there, whose paths must be shorter than pytest's.
    with tempfile.TemporaryDirectory() as scratch:
        yield run
