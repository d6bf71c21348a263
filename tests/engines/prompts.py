# SPDX-License-Identifier: Apache-2.0
"""The models, the prompts, and what a single instance answers to them."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import pytest
from network import Host
from server import ENGINES, HERE


class Model(NamedTuple):
    path: Path
    context: int
    kv_bytes: int  # of one token, in float32


SMOLLM = Model(ENGINES / "models/SmolLM2-135M-Instruct", context=2048, kv_bytes=30 * 2 * 3 * 64 * 4)
# It is quicker, and unlike SmolLM2's its heads can be divided between two ranks.
GPT2 = Model(ENGINES / "models/distilgpt2", context=1024, kv_bytes=6 * 2 * 12 * 64 * 4)


class Prompt(NamedTuple):
    text: str
    answer_length: int


class Answer(NamedTuple):
    prompt_length: int
    tokens: list[int]
    logprobs: list[float]


def passage(start, words, answer_length):
    text = (HERE.parents[1] / "LICENSE").read_text().split()
    return Prompt(" ".join(text[start : start + words]), answer_length)


# From a part of one block to eight blocks, and no two with the same KV in the same place.
VARIED = [passage(i * 150, words, 12) for i, words in enumerate([3, 12, 25, 40, 70, 110, 190])]
LONG = VARIED[-1]
CROWD = [passage(i * 7, 8, 3) for i in range(200)]


def reference(engine, model):
    """A single instance's answer to each prompt. It is kept beside the engines that gave it."""
    prompts = VARIED + (CROWD if model == SMOLLM else [])
    name = f"{engine.__name__.lower()}-{model.path.name}"
    digest = hashlib.sha256(json.dumps(prompts).encode()).hexdigest()[:8]
    file = ENGINES / f"reference-{name}-{digest}.json"
    if not file.exists():
        with Host() as host, engine(f"single-{name}", host, model) as single:
            single.wait_until_up()
            file.write_text(json.dumps(single.ask(prompts)))
    return dict(zip(prompts, map(Answer._make, json.loads(file.read_text())), strict=True))


def assert_same(answers, expected):
    """Greedy tokens often survive a few wrong pages, but their probabilities do not."""
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in expected]
    for answer, right in zip(answers, expected, strict=True):
        assert answer.logprobs == pytest.approx(right.logprobs, abs=1e-3)
