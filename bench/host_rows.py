# SPDX-License-Identifier: Apache-2.0
"""Two processes with host memory."""

from suite.model import BANDWIDTH, Contender, Row
from suite.process import tensorrail

ROWS = [
    Row(
        "host/shm-bulk",
        "same host, 64 MiB",
        BANDWIDTH,
        [Contender("Tensorrail", "tensorrail", tensorrail("--rails shm --size 64M"))],
    )
]
