# SPDX-License-Identifier: Apache-2.0
"""The command `tensorrail-config`, which tells a C or C++ build where this package's files are."""

import argparse

from ._info import packaged


def get_include() -> str:
    """The folder to give a compiler, so that it finds <tensorrail/tensorrail.h>."""
    return packaged("include")


def main() -> None:
    folder = packaged("").rstrip("/")
    answers = {
        "--cflags": (f"-I{get_include()}", "the compiler's flags"),
        "--libs": (f"-L{folder} -ltensorrail -Wl,-rpath,{folder}", "the linker's flags"),
        "--pkgconfigdir": (packaged("pkgconfig"), "a folder for PKG_CONFIG_PATH"),
        "--cmakedir": (packaged("cmake"), "a folder for CMake's tensorrail_DIR"),
    }
    parser = argparse.ArgumentParser(
        prog="tensorrail-config",
        description="Prints what a C or C++ build needs to use this package's library.",
    )
    for flag, (answer, meaning) in answers.items():
        parser.add_argument(flag, action="append_const", dest="asked", const=answer, help=meaning)
    asked = parser.parse_args().asked
    if not asked:
        parser.error(f"give one or more of {', '.join(answers)}")
    print(*asked)
