# SPDX-License-Identifier: Apache-2.0
"""Makes NIXL find the backend TENSORRAIL: python -m tensorrail.nixl install|check|uninstall

NIXL looks for backends in one folder, and NIXL_PLUGIN_DIR would replace that folder and hide UCX.
So the backend is linked into it.
"""

import argparse
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ._info import packaged

__all__ = ["NEWEST", "OLDEST", "plugin_path"]

# The releases of NIXL whose layouts the plugin has. Its build and its tests read these two lines.
OLDEST = "1.0.0"
NEWEST = "1.5.2"

_PLUGIN = "libplugin_TENSORRAIL.so"
# The loader looks for the plugin's library beside the link, and not beside its target.
_FILES = ("libtensorrail.so.0", _PLUGIN)

_PROBE_SECONDS = 120
_PROBE = """
import importlib, sys
api = importlib.import_module(sys.argv[1] + "._api")
api.nixl_agent("check", api.nixl_agent_config(backends=[])).create_backend(
    "TENSORRAIL", {"listen": "127.0.0.1:0"}
)
"""


class _Failure(Exception):
    pass


@dataclass(frozen=True)
class _Nixl:
    package: str
    release: str
    plugins: Path

    def __str__(self) -> str:
        return f"{self.package} {self.release}"


def plugin_path() -> str:
    """The file of the NIXL plugin that came with the package."""
    return packaged(_PLUGIN)


def _find() -> list[_Nixl]:
    """NIXL has a package for each CUDA version. Of each, this is the one that Python imports."""
    found: dict[str, _Nixl] = {}
    for distribution in metadata.distributions():
        package = (distribution.metadata["Name"] or "").lower().replace("-", "_")
        plugins = Path(str(distribution.locate_file(f".{package}.mesonpy.libs/plugins")))
        if package.startswith("nixl") and plugins.is_dir():
            found.setdefault(package, _Nixl(package, distribution.version, plugins))
    return list(found.values())


def _numbers(release: str) -> tuple[int, ...]:
    match = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", release)
    return tuple(map(int, match.groups())) if match else ()


def _require_support(nixl: _Nixl) -> None:
    if not os.path.exists(plugin_path()):
        raise _Failure(
            "this Tensorrail was built without a C++ compiler, and so without the backend; "
            "install g++, and then Tensorrail again, with pip's --no-cache-dir"
        )
    if not _numbers(OLDEST) <= _numbers(nixl.release) <= _numbers(NEWEST):
        raise _Failure(
            f"the backend knows the layouts of NIXL {OLDEST} to {NEWEST}; "
            f"run `pip install nixl=={NEWEST}`, or install a newer Tensorrail"
        )


def _is_linked(nixl: _Nixl, name: str) -> bool:
    link = nixl.plugins / name
    return link.exists() and link.samefile(packaged(name))


def _install(nixl: _Nixl) -> str:
    _require_support(nixl)
    missing = [name for name in _FILES if not _is_linked(nixl, name)]
    for name in missing:
        # Relative, so that the environment can be moved. Renamed, since ranks may all run this.
        target = os.path.relpath(os.path.realpath(packaged(name)), nixl.plugins.resolve())
        draft = nixl.plugins / f".{os.urandom(8).hex()}"
        draft.symlink_to(target)
        draft.replace(nixl.plugins / name)
    return f"{'installed' if missing else 'already installed'} in {nixl.plugins}"


def _uninstall(nixl: _Nixl) -> str:
    present = [nixl.plugins / name for name in _FILES if os.path.lexists(nixl.plugins / name)]
    for link in reversed(present):
        link.unlink(missing_ok=True)
    return f"removed from {nixl.plugins}" if present else "was not installed"


def _check(nixl: _Nixl) -> str:
    _require_support(nixl)
    if not all(_is_linked(nixl, name) for name in _FILES):
        raise _Failure("the backend is not installed; run `python -m tensorrail.nixl install`")
    # Apart, since two packages of NIXL cannot share a process.
    command = [sys.executable, "-c", _PROBE, nixl.package]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        raise _Failure(
            f"the backend did not start in {_PROBE_SECONDS} s; see if `tensorrail info` hangs too"
        ) from None
    if probe.returncode:
        raise _Failure(f"starting the backend gave status {probe.returncode}:\n{probe.stderr}")
    return "the backend TENSORRAIL starts"


def _main() -> int:
    actions = {"install": _install, "check": _check, "uninstall": _uninstall}
    parser = argparse.ArgumentParser(
        prog="python -m tensorrail.nixl",
        description="Adds the backend TENSORRAIL to each NIXL of this Python, beside its others.",
    )
    parser.add_argument("action", choices=actions, help="check also has NIXL start the backend")
    action = parser.parse_args().action

    found = _find()
    if not found:
        print(f"{sys.executable} has no NIXL; run `pip install 'nixl<={NEWEST}'`", file=sys.stderr)
        return 0 if action == "uninstall" else 1
    status = 0
    for nixl in found:
        try:
            print(f"{nixl}: {actions[action](nixl)}")
            continue
        except _Failure as failure:
            cause = str(failure)
        except OSError as error:
            cause = (
                f"cannot change {nixl.plugins}: {error.strerror}; "
                "run this as the user who installed NIXL, or while the image is built"
            )
        print(f"{nixl}: {cause}", file=sys.stderr)
        status = 1
    other = os.environ.get("NIXL_PLUGIN_DIR")
    if other is not None and action != "uninstall" and not Path(other, _PLUGIN).exists():
        print(f"NIXL_PLUGIN_DIR has NIXL look only in {other!r}; unset it", file=sys.stderr)
        status = 1
    return status


if __name__ == "__main__":
    sys.exit(_main())
