# SPDX-License-Identifier: Apache-2.0
"""What travels with the weights, what stays behind, and what it replaces."""

import json
import os

import pytest
from harness import INDEX, PATIENCE, layers, pull, refused, run, tree, write_shards
from safetensors.numpy import save

WEIGHTS, OTHER = save(layers(0, 1)), save(layers(1, 1))
TRANSFORMER = {
    "model.safetensors": WEIGHTS,
    "config.json": b"{}",
    "generation_config.json": b'{"temperature": 1}',
    "tokenizer.json": b"tokens",
    "tokenizer.model": b"\0pieces",
    "tokenizer_config.json": b"[]",
    "merges.txt": b"",
    "chat_template.jinja": b"{{ x }}",
    "additional_chat_templates/tools.jinja": b"{{ y }}",
    "preprocessor_config.json": b"{ }",
}
SENTENCES = {
    "model.safetensors": WEIGHTS,
    "modules.json": json.dumps([{"path": p} for p in ("", "1_Pooling", "head", "..")]).encode(),
    "sentence_bert_config.json": b"{}",
    "1_Pooling/config.json": b"{}",
    "head/config.json": b"{}",
    "head/model.safetensors": OTHER,
}
PIPELINE = {
    "model_index.json": b'{"prior": ["diffusers", "Prior"], "old": [null, null], "_name": "a"}',
    "prior/config.json": b"{}",
    "prior/diffusion_pytorch_model.safetensors": WEIGHTS,
    "text_encoder/model.safetensors": OTHER,
    "tokenizer/vocab.json": b"{}",
    "scheduler/scheduler_config.json": b"{}",
}
ADAPTED = TRANSFORMER | {"adapter_config.json": b"{}", "adapter_model.safetensors": OTHER}
PRIVATE = {
    ".env": b"secret",
    ".git/config.json": b"{}",
    "credentials.json": b"secret",
    "modeling.py": b"pass",
    "optimizer.pt": b"state",
    "checkpoint-500/config.json": b"{}",
    "checkpoint-500/model.safetensors": OTHER,
    "old/model.safetensors": OTHER,
}


def make(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def said(server):
    server.terminate()
    return server.communicate(timeout=PATIENCE)[1]


@pytest.fixture
def offer(serve, tmp_path_factory):
    return lambda files, *args: serve(make(tmp_path_factory.mktemp("source"), files), *args).address


@pytest.fixture
def marks(out):
    try:
        os.setxattr(out, "user.test", b"1")
    except OSError as error:
        pytest.skip(f"no extended attributes: {error}")


@pytest.mark.parametrize("files", [TRANSFORMER, SENTENCES, PIPELINE, ADAPTED])
@pytest.mark.parametrize("memory", ["--memory=plain", "--device=emulated"])
def test_what_a_model_needs_arrives_and_nothing_else(serve, tmp_path, out, files, memory):
    server = serve(make(tmp_path / "source", files | PRIVATE), memory)
    assert pull(server.address, "-o", out / "copy")["files"] == len(files)
    assert tree(out / "copy") == files
    left_out = ".env, .git/, checkpoint-500/, credentials.json, modeling.py, old/, optimizer.pt;"
    assert f"left out {left_out}" in said(server)


def test_a_snapshot_of_links_arrives_as_files(serve, tmp_path, out):
    snapshot = tmp_path / "snapshots" / "main"
    for i, (name, data) in enumerate(SENTENCES.items()):
        make(tmp_path, {f"blobs/{i}": data})
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to("../" * (2 + name.count("/")) + f"blobs/{i}")
    (snapshot / "vocab.txt").symlink_to("../../blobs/never-fetched")
    (snapshot / "1_Pooling" / "1_Pooling").symlink_to(".")
    server = serve(f"{snapshot}/")
    pull(server.address, "-o", out)
    assert {k: v for k, v in tree(out).items() if k.count("/") < 2} == SENTENCES
    assert not any(path.is_symlink() for path in out.rglob("*"))
    assert "vocab.txt is a link to a file that is missing" in said(server)
    assert "snapshots/REVISION" in refused("serve", tmp_path)


def test_a_part_is_chosen_and_checked_as_a_model_is(serve, tmp_path, out):
    source = make(tmp_path / "source", PIPELINE)
    expected = tree(write_shards(source / "unet").parent)
    make(source, {"prior/diffusion_pytorch_model.fp16.safetensors": OTHER, "vae/a.bin": b"x"})
    server = serve(source)
    pull(server.address, "-o", out)
    assert tree(out) == expected
    assert "left out prior/diffusion_pytorch_model.fp16.safetensors, vae/;" in said(server)
    (source / "text_encoder/model.safetensors").write_bytes(OTHER[:-1])
    assert "text_encoder/model.safetensors is damaged" in refused("serve", source)


def test_a_file_is_served_alone(serve, tmp_path, out):
    source = make(tmp_path / "source", TRANSFORMER)
    pull(serve(source / "model.safetensors").address, "-o", out)
    assert tree(out) == {"model.safetensors": WEIGHTS}
    assert "no folder" in refused("serve", source / "model.safetensors", "--include=*", status=2)


def test_the_file_that_the_config_names_keeps_its_place(offer, out):
    files = {
        "config.json": b'{"transformers_weights": "a/b.safetensors"}',
        "a/b.safetensors": WEIGHTS,
    }
    pull(offer(files), "-o", out)
    assert tree(out) == files


def test_a_glob_adds_any_file(offer, tmp_path, out):
    files = {"q4.gguf": b"GGUF4", "q8/1.gguf": b"GGUF8", "config.json": b"{}"}
    address = offer(files | PRIVATE, "--include", "*.gguf", "--include", "./q*/*")
    assert "3 files" in run("pull", address, "-o", out).stdout
    assert tree(out) == files
    assert "give -o a folder" in refused("pull", address, "-o", tmp_path / "one.safetensors")
    assert "has none" in refused("pull", address, "--only", "*")
    source = make(tmp_path / "source", files)
    assert "--include" in refused("serve", source)
    assert "'q8' matches no file" in refused("serve", source, "--include", "q8")


def test_a_star_exposes_nothing_hidden(serve, tmp_path):
    source = make(tmp_path / "source", TRANSFORMER | PRIVATE | {"old/.key": b"secret"})
    server = serve(source, "--include=*", "--include=*/*")
    assert "left out .env, .git/, old/.key;" in said(server)


def test_the_puller_must_ask_for_code_too(offer, out):
    address = offer(TRANSFORMER | PRIVATE, "--include=*.py", "--include=.env")
    assert "leaving out .env, modeling.py" in run("pull", address, "-o", out).stderr
    assert tree(out) == TRANSFORMER
    pull(address, "-o", out, "--include=*")
    assert tree(out) == TRANSFORMER | {"modeling.py": b"pass"}
    assert "matches none" in refused("pull", address, "--include=optimizer.pt")


def test_a_filter_or_a_merge_leaves_other_files_out(offer, out):
    address = offer(SENTENCES)
    done = run("pull", address, "-o", out / "some", "--only", "*.bias")
    assert set(tree(out / "some")) == set(SENTENCES) - {"head/model.safetensors"}
    assert "leaving out head/model.safetensors" in done.stderr
    assert "modules.json" in run("pull", address, "-o", out / "one.safetensors").stderr
    assert (out / "one.safetensors").read_bytes() == WEIGHTS


def test_editing_a_served_config_harms_no_pull(serve, tmp_path, out):
    address = serve(make(tmp_path / "source", TRANSFORMER)).address
    (tmp_path / "source/config.json").write_text("")
    pull(address, "-o", out)
    assert tree(out) == TRANSFORMER


def test_a_config_of_the_users_is_kept_as_a_backup(offer, out):
    """The folder is as release 0.1.0 pulled it, with the configs that its user then added."""
    mine = {"config.json": b"mine", "config.json.~1~": b"older", "vocab.txt": b"a", "notes": b"b"}
    make(write_shards(out), mine | {"tokenizer.json": TRANSFORMER["tokenizer.json"]})
    (out / "config.json").chmod(0o600)
    done = run("pull", offer(TRANSFORMER), "-o", out)
    assert tree(out) == mine | TRANSFORMER | {"config.json.~2~": b"mine"}
    assert (out / "config.json.~2~").stat().st_mode & 0o777 == 0o600
    assert "config.json.~2~" in done.stderr
    assert "kept vocab.txt" in done.stderr


@pytest.mark.usefixtures("marks")
def test_an_update_replaces_what_was_pulled_and_keeps_edits(offer, out):
    pull(offer(TRANSFORMER), "-o", out)
    (out / "tokenizer.json").write_bytes(b"edited")
    os.utime(out / "tokenizer.json", (1, 1))
    newer = TRANSFORMER | {"config.json": b"[]", "tokenizer.json": b"newer"}
    del newer["chat_template.jinja"]
    assert "removed chat_template.jinja" in run("pull", offer(newer), "-o", out).stderr
    assert tree(out) == newer | {"tokenizer.json.~1~": b"edited"}


def test_a_checkpoint_without_a_tokenizer_leaves_the_old_one(offer, out):
    pull(offer(TRANSFORMER), "-o", out)
    pull(offer({"model.safetensors": OTHER}), "-o", out)
    assert tree(out) == TRANSFORMER | {"model.safetensors": OTHER}


def test_a_part_that_changes_form_leaves_nothing_to_load_instead(serve, offer, tmp_path, out):
    pull(offer(PIPELINE), "-o", out)
    source = make(tmp_path / "source", PIPELINE)
    (write_shards(source / "text_encoder") / "model.safetensors").unlink()
    pull(serve(source).address, "-o", out)
    assert tree(out) == tree(source)
    assert f"removed text_encoder/{INDEX}" in run("pull", offer(PIPELINE), "-o", out).stderr
    assert tree(out) == PIPELINE


def test_links_at_the_destination_lead_no_write_outside(offer, tmp_path, out):
    outside = make(tmp_path / "outside", {"config.json": b"mine", "model.safetensors": b"mine"})
    before, address = tree(outside), offer(SENTENCES)
    (out / "head").symlink_to(outside)
    (out / "modules.json").symlink_to(outside / "config.json")
    (out / "sentence_bert_config.json").symlink_to(outside / "absent")
    assert "no link to a folder is followed" in refused("pull", address, "-o", out)
    (out / "head").unlink()
    pull(address, "-o", out)
    assert tree(out) == SENTENCES | {"modules.json.~1~": b"mine"}
    assert tree(outside) == before
