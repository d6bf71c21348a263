# SPDX-License-Identifier: Apache-2.0
"""from_pretrained loads what the command pulls from a Hugging Face cache snapshot."""

import subprocess
import sys

import pytest
from support import PATIENCE

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

COMMAND = [sys.executable, "-m", "tensorrail"]
CHAT = [{"role": "user", "content": "move the tensors"}]


def snapshot(cache, seed, shard_size):
    """Saves a small Llama and its tokenizer, and leaves links to blobs as the hub's cache does."""
    torch.manual_seed(seed)
    words = ["<unk>", "user", "move", "the", "tensors", f"begin{seed}"]
    vocabulary = {word: (i + seed) % len(words) for i, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    tokenizer.chat_template = words[-1] + " {{ messages[0].role }} {{ messages[0].content }}"
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(words), num_hidden_layers=seed, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    model.generation_config.max_new_tokens = 3 + seed
    folder = cache / "snapshots" / "main"
    model.save_pretrained(folder, max_shard_size=shard_size)
    tokenizer.save_pretrained(folder)
    (cache / "blobs").mkdir()
    for i, path in enumerate(sorted(folder.iterdir())):
        path.rename(cache / "blobs" / str(i))
        path.symlink_to(f"../../blobs/{i}")
    return folder, model, tokenizer


def behaviour(model, tokenizer):
    inputs = tokenizer.apply_chat_template(CHAT, return_tensors="pt", return_dict=True)
    logits = model(inputs["input_ids"]).logits
    return inputs["input_ids"].tolist(), logits.tolist(), model.generation_config.max_new_tokens


def test_a_pulled_snapshot_loads_and_so_does_its_update(tmp_path):
    copy = tmp_path / "copy"
    for seed, shard_size in [(1, "1GB"), (2, "8KB")]:
        folder, model, tokenizer = snapshot(tmp_path / str(seed), seed, shard_size)
        with subprocess.Popen([*COMMAND, "serve", folder], stdout=subprocess.PIPE) as server:
            try:
                address = server.stdout.readline().strip()
                subprocess.run(
                    [*COMMAND, "pull", address, "-o", copy], check=True, timeout=PATIENCE
                )
            finally:
                server.terminate()
        assert (copy / "model.safetensors.index.json").exists() == (seed == 2)
        loaded = [
            kind.from_pretrained(copy, local_files_only=True)
            for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
        ]
        assert behaviour(*loaded) == behaviour(model, tokenizer)
