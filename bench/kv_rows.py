# SPDX-License-Identifier: Apache-2.0
"""One request's KV cache in host memory, through NIXL's API: our backend beside its UCX backend."""

from host_rows import SHM, segments
from suite.model import TIME, Contender, Row, Target
from suite.peers import package_version, script
from suite.process import BUILD

OURS, UCX = "Tensorrail", "UCX backend"
PLACES = {"shm": "same host", "tcp": "TCP"}
# With no progress thread, the prefiller polls. Without error handling, UCX may use any transport.
BARE = "--params ucx_error_handling_mode:none"
POLLED = f"--progress 0 {BARE}"
UCX_SETTINGS = {
    "shm": [
        f"{SHM},tcp UCX_CMA_SEG_SIZE=8m {POLLED}",
        f"{SHM},tcp {POLLED}",
        f"{SHM},tcp {POLLED},num_threads:2,split_batch_size:128",
        f"{SHM},tcp {BARE}",
    ],
    "tcp": [
        f"{segments('1m')} {POLLED}",
        f"{segments('64k')} {POLLED}",
        f"{segments('1m')} --progress 0",
        f"{segments('1m')} {BARE}",
    ],
}


def nixl_version() -> str:
    return f"of NIXL {package_version('nixl-cu12')()}"


def request(rail: str, tokens: int) -> Row:
    size = f"--tokens {tokens}"
    ours = f"--backend TENSORRAIL --params rails:{rail} {size}"
    theirs = [f"{each} {size}" for each in UCX_SETTINGS[rail]]
    return Row(
        f"kv/{rail}-{tokens}",
        f"KV cache of {tokens:,} tokens through NIXL, {PLACES[rail]}",
        TIME,
        [
            Contender(OURS, "tensorrail", script("nixl_kv", ours, NIXL_PLUGIN_DIR=str(BUILD))),
            Contender(UCX, "peer", script("nixl_kv", *theirs), nixl_version),
        ],
        [Target(OURS, [UCX], 1)],
        "One program reads 32 layers in random pages of 32 KiB, which is 128 KiB a token, one "
        "request at a time. The first request is checked, and not timed.",
    )


ROWS = [request(rail, tokens) for rail in PLACES for tokens in (128, 4096)]
