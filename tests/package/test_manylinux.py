# SPDX-License-Identifier: Apache-2.0
"""The wheel that TRL_WHEEL names needs only glibc 2.28. scripts/wheel made it and TOOLS."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

ROOT = Path(__file__).parents[2]
TOOLS = Path(os.environ.get("TRL_TOOLCHAIN", ROOT / "build-wheel")).resolve() / "tools"
GLIBC = r"lib(c|m|dl|rt|pthread)\.so\.\d|ld-linux.*"

# Takes an empty folder, glibc's folder and those to keep, then "--" and a command.
CHROOT = """
root=$1
mkdir -p "$root/lib64" && mount --bind "$2" "$root/lib64" && ln -sfn lib64 "$root/lib"
shift 2
while [ "$1" != -- ]; do mkdir -p "$root$1" && mount --rbind "$1" "$root$1" && shift; done
shift
exec chroot "$root" "$@"
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel():
    path = Path(os.environ.get("TRL_WHEEL", ""))
    if "manylinux" not in path.name:
        pytest.skip("TRL_WHEEL names no manylinux wheel, which takes micromamba to build")
    return path.resolve()


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    run(sys.executable, "-m", "pip", "install", "--no-index", "--target", folder, wheel)
    return folder


@pytest.fixture(scope="module")
def binaries(site):
    files = [path for path in site.rglob("*") if path.is_file()]
    found = {path.name: path for path in files if path.read_bytes().startswith(b"\x7fELF")}
    assert {"tensorrail", "libnccl-net-tensorrail.so", "libplugin_TENSORRAIL.so"} <= set(found)
    return found


@pytest.fixture
def on_old_glibc(site, tmp_path, tmp_path_factory):
    """Runs Python 3.10 in a root that has glibc 2.28, the wheel, tmp_path, and no system."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    trial = subprocess.run([*unshare, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"no mount namespace: {trial.stderr.strip()}")
    (glibc,) = TOOLS.glob("*/sysroot/lib64")
    folders = [
        tmp_path_factory.mktemp("root"),
        glibc,
        "/dev",
        "/proc",
        "/sys",
        TOOLS,
        site,
        tmp_path,
    ]
    python = [*unshare, "sh", "-ec", CHROOT, "sh", *folders, "--", TOOLS / "bin/python"]
    env = {"PATH": f"{os.environ['PATH']}:/usr/sbin", "PYTHONPATH": str(site)}
    return lambda source, *args: run(*python, "-c", source, *args, env=env)


def test_auditwheel_agrees_with_the_tag(wheel):
    report = " ".join(run(TOOLS / "bin/auditwheel", "show", wheel).split())
    assert re.search(r"-manylinux_2_28_\w+\.whl$", wheel.name)
    assert int(re.search(r'following platform tag: "manylinux_2_(\d+)_', report)[1]) <= 28


def test_it_links_only_glibc_and_itself(binaries):
    for name, path in binaries.items():
        dynamic = run("objdump", "-p", path)
        needed = set(re.findall(r"NEEDED\s+(\S+)", dynamic)) - set(binaries)
        assert not [other for other in needed if not re.fullmatch(GLIBC, other)], name
        assert re.findall(r"R(?:UN)?PATH\s+(\S+?)/?$", dynamic, re.M) == ["$ORIGIN"], name


def test_what_is_linked_in_neither_offers_nor_takes_symbols(binaries):
    ours = r"trl_|TENSORRAIL_|_?Py|ncclNetPlugin_|nixl_plugin_|json_|jansson_|libjansson"
    toolchain = r".*@GLIBC_|_*pthread_|_ITM_|_ZGTt|__gmon_start__|__cxa_pure_virtual"
    for name, path in binaries.items():
        symbols = run("nm", "--dynamic", "--format=just-symbols", path).split()
        assert not [each for each in symbols if not re.match(f"{ours}|{toolchain}", each)], name


def test_the_licences_go_with_it(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = [entry.filename for entry in archive.infolist() if entry.file_size]
    found = {match[1] for name in names if (match := re.search(r"/licenses/(.+)/", name))}
    assert found == {"gcc", "jansson", "libfabric", "libhwloc", "openssl", "rdma-core", "xxhash"}


def test_the_machines_openssl_configuration_is_not_for_the_private_copy(site, tmp_path):
    (tmp_path / "fips.cnf").write_text(
        "config_diagnostics = 1\nopenssl_conf = top\n[top]\nalg_section = algorithms\n"
        "[algorithms]\ndefault_properties = fips=yes\n"
    )
    command = [site / "tensorrail/tensorrail", "check", "--rails", "tcp", "--only", "path"]
    run(*command, "--size", "1M", env={"OPENSSL_CONF": tmp_path / "fips.cnf"})


@pytest.mark.parametrize("rail", ["shm", "tcp"])
def test_the_command_moves_a_model_on_old_glibc(on_old_glibc, tmp_path, rail):
    model, copy = tmp_path / "model.safetensors", tmp_path / "copy.safetensors"
    random = np.random.default_rng(0)
    save_file({f"layer{i}": random.random((1024, 1024), np.float32) for i in range(8)}, model)
    source = """if True:
        import json, subprocess, sys
        model, copy, rail = sys.argv[1:]
        command = [sys.executable, "-m", "tensorrail"]
        server = subprocess.Popen([*command, "serve", model], stdout=subprocess.PIPE, text=True)
        try:
            pull = ["pull", server.stdout.readline().strip(), "-o", copy, "--rails", rail]
            report = json.loads(subprocess.check_output([*command, *pull, "--verify", "--json"]))
            print(json.dumps([report, open(f"/proc/{server.pid}/maps").read()]))
        finally:
            server.terminate()
        sys.exit(server.wait())
    """
    report, maps = json.loads(on_old_glibc(source, model, copy, rail))
    assert copy.read_bytes() == model.read_bytes()
    assert report["rails"][rail] >= 32 << 20
    libraries = set(re.findall(r"/((?:lib|ld)[^/]*\.so\S*)$", maps, re.M))
    assert "libc-2.28.so" in libraries
    others = {name for name in libraries if not name.endswith("-2.28.so")}
    assert others == {"libtensorrail.so.0", "libjansson.so.4"}


@pytest.mark.parametrize("linked", [False, True], ids=["directly", "through_a_link_as_by_nixl"])
def test_the_module_and_the_plugins_work_on_old_glibc(on_old_glibc, site, tmp_path, linked):
    link = tmp_path / "libtensorrail.so.0"
    link.symlink_to(site / "tensorrail" / link.name)
    source = """if True:
        import ctypes, os, ssl, sys
        first = [ctypes.CDLL(path) for path in sys.argv[1:]]
        import tensorrail as trl, tensorrail.nixl, tensorrail.weights
        assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"
        with trl.Node() as one, trl.Node() as other:
            one.send("key", bytes(range(256)) * 1000)
            got = other.connect(one.address).recv("key").wait()
        assert bytes(got) == bytes(range(256)) * 1000 and ssl.RAND_bytes(1)
        assert len(trl.Cluster({"worker": ["a:1", "b:1"]}, task="worker:0").tasks()) == 2
        assert ctypes.CDLL(trl.nccl_plugin_path()).ncclNetPlugin_v10
        assert not ctypes.CDLL(trl.nixl.plugin_path()).nixl_plugin_init(), "it took us for NIXL"
        print(open("/proc/self/maps").read())
    """
    assert str(site / "tensorrail/libjansson.so.4") in on_old_glibc(source, *[link] * linked)
