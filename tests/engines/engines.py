# SPDX-License-Identifier: Apache-2.0
"""How vLLM and SGLang are started, and how a router would use a prefiller and a decoder."""

import itertools
import json
import secrets

from prompts import Answer
from server import ENGINES, PROGRAMS, Call, Server

BACKEND = "TENSORRAIL"
# The requests that a server runs at once, and the tokens that its KV cache holds.
BATCH = 8
CACHE = BATCH * 2048


class Request:
    """A prompt under way. The first call answers it; another may be to the prefiller."""

    def __init__(self, parse, *calls):
        self.parse, self.calls = parse, calls

    def answer(self):
        return self.parse(self.calls[0].json())

    def abort(self):
        for call in self.calls:
            call.abort()


class Engine(Server):
    def ask(self, prompts):
        requests = [Request(self.parse, self.generate(prompt)) for prompt in prompts]
        return [request.answer() for request in requests]


class Vllm(Engine):
    UP = "/health"
    # A prefiller frees a request's blocks after this many seconds, unless the decoder renews them.
    LEASE = 30

    def __init__(
        self, name, host, model, role=None, *, ranks=1, push=False, options=(), variables=None
    ):
        super().__init__(name, host, variables or {})
        self.variables |= {
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_HOST": host.address,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(self.port + 1),
        }
        self.command = [
            *(PROGRAMS / "vllm", "serve", model.path, "--host", host.address, "--port", self.port),
            *("--dtype", "float32", "--enforce-eager", "--tensor-parallel-size", ranks),
            *("--max-model-len", model.context, "--max-num-seqs", BATCH, "--block-size", 32),
            *("--kv-cache-memory-bytes", CACHE * model.kv_bytes // ranks),
            *("--gpu-memory-utilization", 0.05, "--no-enable-prefix-caching", *options),
        ]
        if role:
            config = {
                "kv_connector": "NixlPushConnector" if push else "NixlConnector",
                "kv_role": {"prefill": "kv_producer", "decode": "kv_consumer"}[role],
                "kv_buffer_device": "cpu",
                "kv_load_failure_policy": "fail",
                "kv_connector_extra_config": {"backends": [BACKEND]},
            }
            self.command += ["--kv-transfer-config", json.dumps(config)]

    def generate(self, prompt, **more):
        body = {"prompt": prompt.text, "max_tokens": prompt.answer_length, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True, "logprobs": 0}
        return Call(self, "/v1/completions", body | more)

    @staticmethod
    def parse(reply):
        [choice] = reply["choices"]
        logprobs = choice["logprobs"]["token_logprobs"]
        return Answer(len(choice["prompt_token_ids"]), choice["token_ids"], logprobs)

    def decode(self, prefiller, prompts):
        ask = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        requests = []
        # A lease starts when its prefill ends, so the prefiller must not run far ahead.
        for batch in itertools.batched(prompts, BATCH):
            # The push connector matches the two halves of a request by its id.
            ids = {secrets.token_hex(16): prompt for prompt in batch}
            prefills = [prefiller.generate(ids[id], request_id=id, **ask) for id in ids]
            blocks = [prefill.json()["kv_transfer_params"] for prefill in prefills]
            for id, params in zip(ids, blocks, strict=True):
                call = self.generate(ids[id], request_id=id, kv_transfer_params=params)
                requests.append(Request(self.parse, call))
        return requests

    def transferred(self, prefiller, model):
        return self.counter("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")

    def running(self):
        return self.counter("vllm:num_requests_running")

    def waiting(self):
        return self.counter("vllm:num_requests_waiting")

    def cache_in_use(self):
        return self.counter("vllm:kv_cache_usage_perc")


class Sglang(Engine):
    UP = "/model_info"
    LEASE = 0

    def __init__(self, name, host, model, role=None, *, ranks=1, variables=None):
        super().__init__(name, host, variables or {})
        self.variables["PYTHONPATH"] += f":{ENGINES / 'sglang'}"
        self.variables |= {
            "SGLANG_USE_CPU_ENGINE": "1",
            "SGLANG_CPU_OMP_THREADS_BIND": "|".join(map(str, range(ranks))),
            "SGLANG_HOST_IP": host.address,
            "SGLANG_DISAGGREGATION_NIXL_BACKEND": BACKEND,
        }
        self.command = [
            *(ENGINES / "sglang/bin/sglang", "serve", "--model-path", model.path),
            *("--host", host.address, "--port", self.port, "--device", "cpu", "--dtype", "float32"),
            *("--attention-backend", "torch_native", "--grammar-backend", "none"),
            *("--tp-size", ranks, "--context-length", model.context, "--max-total-tokens", CACHE),
            *("--max-running-requests", BATCH, "--mem-fraction-static", 0.9, "--sleep-on-idle"),
            *("--disable-overlap-schedule", "--disable-radix-cache", "--skip-server-warmup"),
            *("--enable-metrics", "--decode-log-interval", 4),
        ]
        if role:
            self.command += [
                *("--disaggregation-mode", role, "--disaggregation-transfer-backend", "nixl"),
                *("--disaggregation-bootstrap-port", self.port + 1),
            ]
        if role == "decode":
            self.command += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]

    def generate(self, prompt, **more):
        sampling = {"max_new_tokens": prompt.answer_length, "temperature": 0, "ignore_eos": True}
        body = {"text": prompt.text, "sampling_params": sampling, "return_logprob": True}
        return Call(self, "/generate", body | more)

    @staticmethod
    def parse(reply):
        logprobs = [logprob for logprob, *_ in reply["meta_info"]["output_token_logprobs"]]
        return Answer(reply["meta_info"]["prompt_tokens"], reply["output_ids"], logprobs)

    def decode(self, prefiller, prompts):
        requests = []
        for prompt in prompts:
            room = {
                "bootstrap_host": prefiller.host.address,
                "bootstrap_port": prefiller.port + 1,
                "bootstrap_room": secrets.randbits(62),
            }
            calls = [server.generate(prompt, **room) for server in (self, prefiller)]
            requests.append(Request(self.parse, *calls))
        return requests

    def transferred(self, prefiller, model):
        assert self.counter("sglang:realtime_tokens_total", mode="prefill_compute") == 0
        return prefiller.counter("sglang:kv_transfer_total_mb_sum") * 2**20 / model.kv_bytes

    def running(self):
        return self.counter("sglang:num_running_reqs")

    def waiting(self):
        queues = "queue", "decode_prealloc_queue", "decode_transfer_queue"
        return sum(self.counter(f"sglang:num_{queue}_reqs") for queue in queues)

    def cache_in_use(self):
        return self.counter("sglang:num_used_tokens")
