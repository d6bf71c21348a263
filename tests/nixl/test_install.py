# SPDX-License-Identifier: Apache-2.0
"""The plugin's layouts beside real wheels, its refusal of others, and `tensorrail.nixl`."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from agents import Site

from tensorrail import nixl

ABI = Path(__file__).parents[2] / "plugins/nixl/abi.h"


def output(*command):
    return subprocess.check_output(command, text=True)


def arity(parameters):
    while "<" in parameters:
        parameters = re.sub(r"<[^<>]*>", "", parameters)
    return parameters.count(",") + 1 if parameters else 0


def test_the_virtual_functions_are_nixls(each_site):
    """NIXL's own POSIX backend shows each slot of the table as a relocation with a name."""
    library = each_site.plugins / "libplugin_POSIX.so"
    table = re.search(r"(\w+) (\w+) V _ZTV15nixlPosixEngine", output("nm", "-DS", library))
    start, size = (int(number, 16) for number in table.groups())
    slots = {}
    for line in output("readelf", "-rWC", library).splitlines():
        if found := re.match(r"(\w{16}) .*?Engine::(~?\w+)(?:\[.*?\])?\((.*)\)", line):
            slots[int(found[1], 16)] = found[2], arity(found[3])
    # The table begins with an offset, the type's information and two destructors.
    theirs = [slots[address] for address in range(start + 32, start + size, 8)]
    ours = re.findall(r"virtual \S+ (\w+)\((.*?)\)", ABI.read_text(), re.S)
    assert [(name, arity(parameters)) for name, parameters in ours] == theirs


def test_the_plugin_needs_nothing_of_nixl_and_shows_only_its_entries():
    symbols = output("nm", "-D", nixl.plugin_path()).splitlines()
    defined = {line.split()[-1] for line in symbols if not line.startswith(" ")}
    assert defined == {"nixl_plugin_init", "nixl_plugin_fini"}
    assert not [line for line in symbols if line.startswith(" ") and "nixl" in line]


@pytest.fixture
def copy(site, tmp_path):
    """Makes an installation without the backend, under any release's name."""

    def copy(release=site.release):
        for entry in site.path.iterdir():
            if entry.name.endswith(".dist-info"):
                (info := tmp_path / f"{site.package}-{release}.dist-info").mkdir()
                (info / "METADATA").write_text(f"Name: {site.package}\nVersion: {release}\n")
            elif entry.name in (site.package, site.plugins.parent.name):
                ours = shutil.ignore_patterns("*TENSORRAIL*", "libtensorrail*")
                shutil.copytree(entry, tmp_path / entry.name, ignore=ours)
            else:
                (tmp_path / entry.name).symlink_to(entry)
        return Site(tmp_path)

    return copy


def link_by_hand(site):
    for name in ("libplugin_TENSORRAIL.so", "libtensorrail.so.0"):
        (site.plugins / name).symlink_to(Path(nixl.plugin_path()).with_name(name))


def test_install_check_and_uninstall(copy):
    site = copy()
    before = sorted(os.listdir(site.plugins))
    done = site.manage("check")
    assert (done.returncode, "python -m tensorrail.nixl install" in done.stderr) == (1, True)
    (site.plugins / "libplugin_TENSORRAIL.so").symlink_to("/of/an/environment/that/has/gone")
    for action, says in [
        ("install", ": installed in"),
        ("install", "already installed"),
        ("check", "starts"),
        ("uninstall", "removed"),
        ("uninstall", "was not installed"),
    ]:
        done = site.manage(action)
        assert (done.returncode, says in done.stdout) == (0, True), done
    assert sorted(os.listdir(site.plugins)) == before


@pytest.mark.parametrize("release", ["0.10.1", "1.10.0", f"{nixl.NEWEST}.dev3"])
def test_an_unknown_release_is_refused_by_name(copy, spawn, release):
    site = copy(release)
    done = site.manage("install")
    assert done.returncode == 1
    assert f"{release}: the backend knows the layouts of NIXL {nixl.OLDEST} to" in done.stderr
    assert not list(site.plugins.glob("*TENSORRAIL*"))
    # NIXL may be upgraded after the backend was installed.
    link_by_hand(site)
    one = spawn(site)
    assert one.open("one", {"listen": "127.0.0.1:0"}) == "NOT_FOUND"
    assert f"this is NIXL {release}, and the plugin knows the layouts of {nixl.OLDEST}" in one.log
    one.kill()


def test_a_nixl_that_is_from_no_wheel_must_state_its_release(copy, spawn):
    site = copy()
    link_by_hand(site)
    release, stated = site.release, site.plugins.with_name("nixl-release")
    one = spawn(site)
    (site.path / f"{site.wheel}.dist-info").rename(site.path / "hidden")
    assert one.open("one", {"listen": "127.0.0.1:0"}) == "NOT_FOUND"
    assert "its release is unknown" in one.log
    stated.write_text(f"{release}\n")
    assert one.open("one", {"listen": "127.0.0.1:0"}) is None
    one.kill()


def test_without_nixl(tmp_path):
    done = Site(tmp_path).manage("install")
    assert (done.returncode, "has no NIXL; run `pip install" in done.stderr) == (1, True)


def test_a_variable_that_hides_the_backend(site, idle, monkeypatch, tmp_path):
    monkeypatch.setenv("NIXL_PLUGIN_DIR", str(tmp_path))
    done = site.manage("install")
    assert (done.returncode, "NIXL_PLUGIN_DIR" in done.stderr) == (1, True)


def test_a_read_only_folder(copy, unshare):
    site = copy()
    site.plugins.chmod(0o555)
    # In a user namespace with no mapping, even root has no capability over the folder.
    done = site.manage("install", ["unshare", "--user"])
    site.plugins.chmod(0o755)
    assert done.returncode == 1
    assert f"cannot change {site.plugins}: Permission denied; run this as the user" in done.stderr
