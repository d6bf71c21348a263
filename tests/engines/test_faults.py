# SPDX-License-Identifier: Apache-2.0
"""One pair of each engine, on two hosts with two cables, through load and faults."""

import contextlib
import time

import pytest
from engines import BATCH, Sglang, Vllm
from network import Cable, Host
from pair import Pair
from prompts import CROWD, LONG, SMOLLM, VARIED, Prompt
from server import RefusedError, until

SETTINGS = {"TENSORRAIL_RAILS": "tcp:rail1,tcp:rail2", "TENSORRAIL_TIMEOUT": "15s"}


@pytest.fixture(scope="module", params=[Vllm, Sglang], ids=["vllm", "sglang"])
def pair(request):
    with Pair("cables", request.param, SMOLLM) as pair:
        hosts = [pair.enter_context(Host()) for _ in range(2)]
        pair.cables = [Cable(number, *hosts) for number in (1, 2)]
        pair.start(*({"host": host, "variables": SETTINGS} for host in hosts))
        yield pair


@contextlib.contextmanager
def in_mid_transfer(pair, prompts):
    """Gives requests whose KV has begun to cross both cables, and will take seconds more."""
    with contextlib.ExitStack() as stack:
        for cable in pair.cables:
            stack.enter_context(cable.slowed("4mbit"))
        before = [cable.carried() for cable in pair.cables]

        def carried():
            return [cable.carried() - old for cable, old in zip(pair.cables, before, strict=True)]

        requests = pair.submit(prompts)
        until(lambda: min(carried()) > 200_000, "both cables carried KV")
        size = pair.expected[LONG].prompt_length * SMOLLM.kv_bytes
        assert sum(carried()) < size * 0.75, "the test was too slow to catch the transfer"
        yield requests


def assert_some_refused_and_none_wrong(pair, requests):
    """What a prefiller had handed to its kernel still arrives, and may be all of a request."""
    refused = 0
    for request in requests:
        try:
            pair.check([LONG], [request])
        except RefusedError:
            refused += 1
    assert refused


def test_tokens(pair):
    for prompt in VARIED[:2]:
        pair.serve([prompt], "tcp")
    pair.serve(VARIED, "tcp")


def test_200_waiting_requests(pair):
    endless = pair.submit([Prompt("Once", SMOLLM.context - 8)] * BATCH)
    until(lambda: pair.decoder.running() == BATCH, "the decoder was full")
    with pair.transferring(CROWD, "tcp"):
        requests = pair.submit(CROWD)
        until(lambda: pair.decoder.waiting() == len(CROWD), "all requests waited")
        time.sleep(pair.engine.LEASE + 2)
        # These would take the blocks of any lease that had ended.
        later = pair.submit(VARIED)
        assert pair.decoder.waiting() >= len(CROWD)
        for request in endless:
            request.abort()
        pair.check(CROWD + VARIED, requests + later)
    if pair.engine is Vllm:
        assert pair.prefiller.counter("vllm:nixl_num_kv_expired_reqs_total") == 0


def test_clients_that_abort_in_mid_transfer(pair):
    for others in VARIED[:4], VARIED[4:1:-1]:
        with in_mid_transfer(pair, [LONG, LONG]) as (aborted, kept):
            aborted.abort()
            # They get the aborted request's pages as soon as the engine takes those to be quiet.
            requests = pair.submit(others)
            time.sleep(2)
        pair.check([LONG, *others], [kept, *requests])
    for server in pair.prefiller, pair.decoder:
        until(lambda server=server: server.cache_in_use() == 0, "all pages were free")


def test_a_rail_cut_under_load(pair):
    cable = pair.cables[0]
    failovers = pair.rail_counter("failovers_total", "tcp")
    with contextlib.ExitStack() as cut:
        with in_mid_transfer(pair, VARIED) as requests:
            cut.enter_context(cable.cut())
        pair.check(VARIED, requests)
        pair.serve(VARIED[:3], "tcp")
        assert pair.rail_counter("failovers_total", "tcp") > failovers

    def in_use_again():
        before = cable.carried()
        pair.serve([LONG], "tcp")
        return cable.carried() > before + 1_000_000

    until(in_use_again, "the mended cable carried KV")


def test_a_frozen_prefiller(pair):
    with contextlib.ExitStack() as freeze:
        with in_mid_transfer(pair, [LONG] * 2) as requests:
            freeze.enter_context(pair.prefiller.frozen())
        assert_some_refused_and_none_wrong(pair, requests)
    # Whatever the prefiller had left to send must stay out of the pages that these get.
    pair.serve(VARIED, "tcp")


def test_a_prefiller_that_is_killed_and_restarted(pair):
    with in_mid_transfer(pair, [LONG] * 2) as requests:
        pair.prefiller.kill()
    try:
        assert_some_refused_and_none_wrong(pair, requests)
    finally:
        pair.prefiller.start()
        pair.prefiller.wait_until_up()
    pair.serve(VARIED, "tcp")
