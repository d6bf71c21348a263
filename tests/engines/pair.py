# SPDX-License-Identifier: Apache-2.0
"""A prefiller and a decoder, whose every answer is held against a single instance's."""

import contextlib

from prompts import assert_same, reference
from server import until


class Pair(contextlib.ExitStack):
    """Owns the servers, and whatever else is entered into it."""

    def __init__(self, name, engine, model, like=None):
        """`like` is another model that gives the same answers."""
        super().__init__()
        self.name, self.engine, self.model = f"{engine.__name__.lower()}-{name}", engine, model
        self.expected = reference(engine, like or model)

    def start(self, prefill, decode):
        """Takes the arguments in which each server differs from a single instance."""
        self.prefiller, self.decoder = (
            self.enter_context(
                self.engine(f"{self.name}-{role}", model=self.model, role=role, **own)
            )
            for role, own in (("prefill", prefill), ("decode", decode))
        )
        self.prefiller.wait_until_up()
        self.decoder.wait_until_up()

    def submit(self, prompts):
        return self.decoder.decode(self.prefiller, prompts)

    def check(self, prompts, requests):
        answers = [request.answer() for request in requests]
        assert_same(answers, [self.expected[prompt] for prompt in prompts])

    def rail_counter(self, name, kind):
        return sum(server.rail_counter(name, kind) for server in (self.prefiller, self.decoder))

    def moved(self, kind):
        return sum(self.rail_counter(f"{way}_bytes_total", kind) for way in ("sent", "received"))

    @contextlib.contextmanager
    def transferring(self, prompts, kind):
        """The engine must count the KV of these prompts as transferred, and the rails as moved."""
        tokens = sum(self.expected[prompt].prompt_length for prompt in prompts)
        counted = self.decoder.transferred(self.prefiller, self.model) + tokens
        moved = self.moved(kind) + tokens * self.model.kv_bytes
        yield
        until(
            lambda: self.decoder.transferred(self.prefiller, self.model) > counted - 0.5,
            f"the engine had counted {tokens} tokens as transferred",
        )
        until(lambda: self.moved(kind) >= moved, f"the KV had moved over {kind}")

    def serve(self, prompts, kind):
        with self.transferring(prompts, kind):
            self.check(prompts, self.submit(prompts))
