# SPDX-License-Identifier: Apache-2.0
"""One request's KV cache on a GPU, by kv_request.py. It needs torch, tensorrail and NIXL."""

import json
import sys
from collections import defaultdict, deque

from suite.model import BANDWIDTH, TIME, Contender, Figures, Kind, Metric, Row, Target
from suite.process import ROOT, run

ROUNDS = 5
TIMEOUT = 300.0
PRODUCTS = Metric("products_kept", "% of the products", 100)
REQUEST = (
    "A decoder reads 32 layers of 32 KiB pages from Python, with new blocks each time. A round's "
    "figure is the median of its requests."
)
BUSY = f"{REQUEST} Busy is beside back-to-back matrix products of 1.4 ms in the decoder's process."

Case = tuple[str, int, bool, bool]  # contender, tokens, shuffled, busy


class Script:
    """Starting torch takes longer than the rounds, so one run gives all of them, for every case."""

    def __init__(self, options: str, rounds: int) -> None:
        self.options, self.rounds = f"--device cuda:0 {options}", rounds
        self.unused: dict[Case, deque[Figures]] = defaultdict(deque)

    def run(self, seconds: float) -> None:
        options = f"{self.options} --json --rounds {self.rounds} --seconds {seconds:f}"
        command = [sys.executable, ROOT / "bench/kv_request.py", *options.split()]
        for text in run(command, timeout=TIMEOUT).output.splitlines():
            if text.startswith("{"):
                line = json.loads(text)
                case = (line["contender"], line["tokens"], line["shuffled"], line["busy"])
                self.unused[case].append(line | {"seconds_per_op": line["median_s"]})

    def contender(self, name: str, kind: Kind, case: Case) -> Contender:
        """Where several of the script's contenders begin with the case's name, takes the best."""

        def queues() -> list[deque[Figures]]:
            return [
                lines
                for each, lines in self.unused.items()
                if lines and each[0].startswith(case[0]) and each[1:] == case[1:]
            ]

        def measure(seconds: float) -> Figures:
            if not queues():
                self.run(seconds)
            return min((lines.popleft() for lines in queues()), key=lambda line: line["median_s"])

        return Contender(name, kind, {self.options: measure}, max_rounds=self.rounds)

    def native(
        self, name: str, tokens: int, shuffled: bool = True, busy: bool = False
    ) -> Contender:
        return self.contender(name, "tensorrail", ("native", tokens, shuffled, busy))


def busy_gpu_rows() -> list[Row]:
    script = Script("--only native --rails shm --busy", ROUNDS)
    return [
        Row(
            f"gpu-kv/shm-{tokens}",
            f"one GPU, {tokens:,} tokens",
            TIME,
            [script.native("busy", tokens, busy=True), script.native("idle", tokens)],
            [Target("busy", [], 2.5)],
            BUSY,
        )
        for tokens in (128, 4096)
    ]


def tcp_row(source: str, where: str) -> Row:
    options = f"--only native --rails tcp --tokens 4096 --source-device {source}"
    script = Script(f"{options} --busy --contiguous", ROUNDS)
    return Row(
        f"gpu-kv/tcp-from-{source.partition(':')[0]}",
        f"TCP from {where}, 4,096 tokens",
        BANDWIDTH,
        [
            script.native("busy", 4096, busy=True),
            script.native("idle", 4096),
            script.native("idle, contiguous", 4096, shuffled=False),
        ],
        [
            Target("busy", ["idle"], 0.6),
            Target("busy", [], 95, PRODUCTS),
            Target("idle", ["idle, contiguous"], 0.85),
        ],
        BUSY,
    )


def nixl_rows(rails: str, where: str) -> list[Row]:
    script = Script(f"--only TENSORRAIL --only UCX --rails {rails}", 1)
    return [
        Row(
            f"gpu-nixl/{rails}-{tokens}",
            f"a KV request through NIXL, {where}, {tokens:,} tokens",
            TIME,
            [
                script.contender("Tensorrail", "tensorrail", ("TENSORRAIL", tokens, True, False)),
                script.contender("UCX", "peer", ("UCX", tokens, True, False)),
            ],
            [Target("Tensorrail", ["UCX"], 1)],
            f"{REQUEST} There is one round, in which UCX has the best of the script's settings.",
        )
        for tokens in (128, 4096)
    ]


ROWS = [
    *busy_gpu_rows(),
    tcp_row("cuda:0", "the same GPU"),
    tcp_row("cpu", "host memory"),
    *nixl_rows("shm", "one GPU"),
    *nixl_rows("tcp", "GPU to GPU over TCP"),
]
