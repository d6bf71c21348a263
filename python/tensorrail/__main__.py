# SPDX-License-Identifier: Apache-2.0
"""The `tensorrail` command, which replaces the interpreter with the packaged program."""

import ctypes
import os
import signal
import sys
from typing import NoReturn

from ._info import packaged


def main() -> NoReturn:
    try:
        ctypes.CDLL("libjansson.so.4")
    except OSError:
        sys.exit("tensorrail: the command needs jansson; install it (on Debian: libjansson4)")
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(packaged("tensorrail"), ["tensorrail", *sys.argv[1:]])


if __name__ == "__main__":
    main()
