# SPDX-License-Identifier: Apache-2.0
"""The wheel that TRL_WHEEL names, in an environment that has nothing else."""

import json
import os
import re
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from support import PATIENCE

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel():
    return Path(os.environ.get("TRL_WHEEL") or pytest.skip("TRL_WHEEL names no wheel"))


def run(*command, **options):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    options = {"env": env, "cwd": "/", "timeout": 3 * PATIENCE} | options
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def programs(wheel, tmp_path_factory):
    home = tmp_path_factory.mktemp("clean")
    venv.create(home, symlinks=True)
    run(
        sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-index", wheel
    )
    return home / "bin"


def test_what_the_wheel_holds(wheel):
    assert wheel.stat().st_size < 5_000_000
    assert "-cp310-abi3-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        (metadata,) = (archive.read(name).decode() for name in names if name.endswith("/METADATA"))
    assert {"tensorrail/py.typed", "tensorrail/_core.pyi"} <= set(names)
    headers = {f"tensorrail/{path.relative_to(ROOT)}" for path in ROOT.glob("include/*/*.h")}
    assert headers == {name for name in names if name.endswith(".h")}
    assert all(name.startswith("tensorrail") and not name.endswith(".c") for name in names)
    needs = re.findall(r"^Requires-Dist: (.*)", metadata, re.M)
    assert needs
    assert all("extra ==" in need for need in needs)


def test_the_module_and_the_plugin_share_one_library_and_need_no_other(programs):
    source = """if True:
        import ctypes, importlib.util, tensorrail as trl
        assert not importlib.util.find_spec("numpy") and not importlib.util.find_spec("torch")
        with trl.Node(rails="shm,tcp") as one, trl.Node(rails="shm,tcp") as other:
            one.send("key", bytes(range(256)) * 1000)
            got = other.connect(one.address).recv("key").wait()
        assert bytes(got) == bytes(range(256)) * 1000
        assert ctypes.CDLL(trl.nccl_plugin_path()).ncclNetPlugin_v10
        print(open("/proc/self/maps").read())
    """
    mapped = set(re.findall(r"/\S+", run(programs / "python", "-c", source)))
    (library,) = (path for path in mapped if "libtensorrail" in path)
    assert Path(library).is_relative_to(programs.parent)
    assert not [path for path in mapped if re.search("lib(cuda|ibverbs|fabric|rdmacm)", path)]


def test_the_nixl_backend_loads_from_the_wheel(programs):
    source = """if True:
        import ctypes, sys
        plugin = ctypes.CDLL(sys.argv[1])
        assert not plugin.nixl_plugin_init(), "it took ctypes for NIXL"
    """
    ask = "import tensorrail.nixl; print(tensorrail.nixl.plugin_path())"
    run(programs / "python", "-c", source, run(programs / "python", "-c", ask).strip())


def test_the_command_moves_a_real_model(programs, tmp_path):
    fetch = [sys.executable, ROOT / "tests/cli/real_model.py"]
    fetched = subprocess.run(fetch, capture_output=True, text=True)
    if fetched.returncode == 77:
        pytest.skip(fetched.stderr.strip().splitlines()[-1].removeprefix("skip: "))
    model, copy = Path(fetched.stdout.strip()), tmp_path / "copy.safetensors"
    command = programs / "tensorrail"
    with subprocess.Popen([command, "serve", model], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().strip()
            report = json.loads(run(command, "pull", address, "-o", copy, "--verify", "--json"))
        finally:
            server.terminate()
    assert (server.returncode, report["tensors"]) == (0, 104)
    assert copy.read_bytes() == model.read_bytes()
    assert subprocess.run([command, "no-such-command"], capture_output=True).returncode == 2


@pytest.mark.parametrize("way", ["flags", "pkg-config", "cmake"])
def test_a_c_program_builds_against_the_wheel(programs, tmp_path, way):
    config = programs / "tensorrail-config"
    if way == "cmake":
        found = f"-Dtensorrail_DIR={run(config, '--cmakedir').strip()}"
        run("cmake", "-S", ROOT / "examples", "-B", tmp_path, "-G", "Ninja", found)
        run("cmake", "--build", tmp_path, "--target", "write")
    else:
        ask = [config]
        if way == "pkg-config":
            path = f"PKG_CONFIG_PATH={run(config, '--pkgconfigdir').strip()}"
            ask = ["env", path, "pkg-config", "tensorrail"]
        flags = run(*ask, "--cflags", "--libs").split()
        run("cc", ROOT / "examples/write.c", *flags, "-o", tmp_path / "write")
    assert str(programs.parent) in run("ldd", tmp_path / "write")
    assert "received layer0, whose sum is 549755289600" in run(tmp_path / "write")


def test_the_stub_matches_the_extension(tmp_path):
    pytest.importorskip("mypy")
    run(sys.executable, "-m", "mypy.stubtest", "tensorrail._core", cwd=tmp_path, env=os.environ)
