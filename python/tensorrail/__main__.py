# SPDX-License-Identifier: Apache-2.0
"""The `tensorrail` command, which replaces the interpreter with the packaged program."""

import os
import signal
import sys
from typing import NoReturn

from ._info import packaged


def main() -> NoReturn:
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(packaged("tensorrail"), ["tensorrail", *sys.argv[1:]])


if __name__ == "__main__":
    main()
