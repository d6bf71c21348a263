# SPDX-License-Identifier: Apache-2.0
"""Each way of laying out a pair gives a single instance's tokens. No test here chooses a rail."""

import json
import shutil

import pytest
import torch
from engines import Sglang, Vllm
from network import Host, software_nics
from pair import Pair
from prompts import GPT2, SMOLLM, VARIED
from safetensors.torch import load_file, save_file

LAYOUTS = {
    "vllm-tp1-to-tp2-shm": (Vllm, "shm", {}, {"ranks": 2}),
    "vllm-tp2-to-tp1-verbs": (Vllm, "verbs", {"ranks": 2}, {}),
    "vllm-push-tcp": (Vllm, "tcp", {"push": True}, {"push": True}),
    "sglang-tp1-to-tp2-verbs": (Sglang, "verbs", {}, {"ranks": 2}),
    "sglang-tp2-to-tp1-shm": (Sglang, "shm", {"ranks": 2}, {}),
}


@pytest.fixture(scope="module")
def even_smollm(tmp_path_factory):
    """SmolLM2 with a fourth group of heads, all zeros. SGLang's GPT-2 fails on two ranks."""
    folder = shutil.copytree(SMOLLM.path, tmp_path_factory.mktemp("even"), dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(SMOLLM.path / "model.safetensors")
    for name, tensor in tensors.items():
        if ".self_attn." in name:
            dim = 1 if ".o_proj." in name else 0
            tensors[name] = torch.cat([tensor, torch.zeros_like(tensor.chunk(3, dim)[0])], dim)
    save_file(tensors, folder / "model.safetensors")
    return SMOLLM._replace(path=folder, kv_bytes=SMOLLM.kv_bytes // 3 * 4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(layout, even_smollm):
    engine, rail, *sides = LAYOUTS[layout]
    models = [GPT2] if engine is Vllm else [even_smollm, SMOLLM]
    with Pair(layout.partition("-")[2], engine, *models) as pair:
        hosts = [pair.enter_context(Host())]
        hosts.append(hosts[0] if rail == "shm" else pair.enter_context(Host()))
        nics = pair.enter_context(software_nics()) if rail == "verbs" else {}
        pair.start(
            *(
                {"host": hosts[i], "variables": nics | {"SOFTNIC_HOST": str(i)}, **side}
                for i, side in enumerate(sides)
            )
        )
        pair.serve(VARIED, rail)
        # Now the connections stand, and pages are used again, by other prompts.
        pair.serve(VARIED[::-1], rail)
