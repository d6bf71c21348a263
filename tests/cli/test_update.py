# SPDX-License-Identifier: Apache-2.0
"""A pull into a folder that holds a model leaves the old model or the new one, and never a mix."""

import itertools
import json
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest
from harness import (
    BIN,
    INDEX,
    PATIENCE,
    compiled,
    contents,
    preloading,
    pull,
    refused,
    run,
    tree,
    write_index,
)
from safetensors.numpy import save_file

SINGLE = "model.safetensors"
SHARDS = ["1.safetensors", "2.safetensors"]
CAPTURED = {"capture_output": True, "text": True, "timeout": PATIENCE}


@pytest.fixture(scope="module")
def mishap(tmp_path_factory):
    """Makes the environment that mishap.c describes."""
    env = preloading(compiled("mishap.c", tmp_path_factory.mktemp("mishap")))
    return lambda **chosen: env | {f"MISHAP_{k.upper()}": str(v) for k, v in chosen.items()}


def write(folder, names, fill, index=INDEX):
    """A model of the tensors a to d, which has an index if it has several files."""
    weight_map = dict(zip("abcd", itertools.cycle(names)))
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        save_file({k: np.full(4, fill) for k, v in weight_map.items() if v == name}, folder / name)
    if len(names) > 1:
        write_index(folder, weight_map)
        (folder / INDEX).rename(folder / index)
    return folder


def visible(folder):
    return {name: data for name, data in tree(folder).items() if not name.startswith(".")}


@pytest.mark.parametrize(
    ("old", "new", "index"),
    [
        ([SINGLE], SHARDS, INDEX),
        (SHARDS, [SINGLE], INDEX),
        ([*SHARDS, "3.safetensors"], SHARDS, INDEX),
        (["model.fp16.safetensors"], SHARDS, "model.safetensors.index.fp16.json"),
        (SHARDS, ["unet.safetensors"], "unet.safetensors.index.json"),
    ],
)
def test_nothing_of_the_old_model_remains(serve, tmp_path, out, old, new, index):
    source = write(tmp_path / "source", new, 2, index)
    write(out, old, 1, index)
    (out / "other.safetensors").write_text("mine")
    done = run("pull", serve(source).address, "-o", out)
    assert tree(out) == tree(source) | {"other.safetensors": b"mine"}
    assert f"removed {old[-1]}" in done.stderr


@pytest.mark.parametrize(
    ("old", "new", "config"),
    [
        ([SINGLE], ["step-9.safetensors"], {}),
        (SHARDS, ["step-9.safetensors"], {}),
        (["chosen.safetensors"], [SINGLE], {"transformers_weights": "chosen.safetensors"}),
        ([SINGLE], SHARDS, {"transformers_weights": SINGLE}),
    ],
)
def test_a_model_that_would_be_loaded_instead(serve, tmp_path, out, old, new, config):
    (write(out, old, 1) / "config.json").write_text(json.dumps(config))
    before, address = tree(out), serve(write(tmp_path / "source", new, 2)).address
    assert "from_pretrained would load instead" in refused("pull", address, "-o", out)
    assert tree(out) == before


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "model.fp16.safetensors"])
def test_an_adapter_or_a_variant_joins_a_model(serve, tmp_path, out, name):
    before, source = tree(write(out, SHARDS, 1)), write(tmp_path / "source", [name], 2)
    pull(serve(source).address, "-o", out)
    assert tree(out) == before | tree(source)


@pytest.mark.parametrize(
    ("old", "new", "target"),
    [
        ([SINGLE], [SINGLE], "."),
        ([SINGLE], SHARDS, "."),
        (SHARDS, [SINGLE], "."),
        (["sub/1.safetensors", "sub/2.safetensors"], SHARDS, "."),
        ([SINGLE], SHARDS, SINGLE),
    ],
)
def test_a_subset_does_not_replace_a_model(serve, tmp_path, out, old, new, target):
    before = tree(write(out, old, 1))
    address = serve(write(tmp_path / "source", new, 2)).address
    assert 'leaves out "b"' in refused("pull", address, "-o", out / target, "--only", "[acd]")
    assert tree(out) == before
    assert pull(address, "-o", out / target, "--only", "*")["tensors"] == 4


def test_a_subset_replaces_itself(serve, tmp_path, out):
    for fill in (1, 2):
        pull(serve(write(tmp_path / str(fill), SHARDS, fill)).address, "-o", out, "--only", "a")
    assert contents(out / SHARDS[0]) == {"a": ("I64", [4], np.full(4, 2).tobytes())}


@pytest.mark.parametrize(
    ("number", "lacks"),
    [
        (signal.SIGKILL, ""),
        (0, ""),
        (signal.SIGKILL, "hard"),
        (signal.SIGKILL, "hard soft"),
    ],
    ids=["killed", "failed", "no hard links", "no links"],
)
def test_a_mishap_at_every_step(serve, mishap, tmp_path, out, number, lacks):
    source = write(tmp_path / "source", [SHARDS[0], "sub/2.safetensors", "3.safetensors"], 2)
    start = write(tmp_path / "start", [SHARDS[0], "sub/2.safetensors", "gone.safetensors"], 1)
    (start / SHARDS[0]).rename(tmp_path / "blob")
    (start / SHARDS[0]).symlink_to("../blob")  # as in a Hugging Face cache
    address, old, new, seen = serve(source).address, tree(start), tree(source), []
    for step in itertools.count(1):
        shutil.rmtree(out)
        shutil.copytree(start, out, symlinks=True)
        env = mishap(at=step, signal=int(number), lacks=lacks)
        done = subprocess.run([BIN, "pull", address, "-o", "."], cwd=out, env=env, **CAPTURED)
        seen.append(visible(out))
        if lacks:
            assert seen[-1].items() <= old.items() or seen[-1].items() <= new.items(), step
        else:
            assert seen[-1] in (old, new), step
        assert done.returncode or seen[-1] == new
        if "mishap" not in done.stderr:
            break
        if (out / ".tensorrail-swap").exists():
            pull(address, "-o", out)
            assert visible(out) == new
            assert not [p for p in out.rglob("*") if p.is_symlink() or p.name.endswith("swap")]
    assert (done.returncode, seen[0], tree(out)) == (0, old, new)
    assert (tmp_path / "blob").read_bytes() == old[SHARDS[0]]


def test_two_pulls_take_turns(serve, spawn, mishap, tmp_path, out):
    write(out, SHARDS, 0)
    one, two = (write(tmp_path / str(fill), SHARDS, fill) for fill in (1, 2))
    env = mishap(at=2, signal=int(signal.SIGSTOP))
    first = spawn("pull", serve(one).address, "-o", out, env=env)
    os.waitid(os.P_PID, first.pid, os.WSTOPPED)
    second = spawn("pull", serve(two).address, "-o", out)
    with pytest.raises(subprocess.TimeoutExpired):
        second.wait(0.3)
    first.send_signal(signal.SIGCONT)
    assert (first.wait(PATIENCE), second.wait(PATIENCE)) == (0, 0)
    assert tree(out) == tree(two)


def test_a_mount_without_locks(serve, mishap, tmp_path, out):
    source = write(tmp_path / "source", SHARDS, 2)
    done = run("pull", serve(source).address, "-o", out, env=mishap(lacks="flock"))
    assert "cannot be resumed" in done.stderr
    assert sorted(os.listdir(out)) == sorted(os.listdir(source))
    assert tree(out) == tree(source)


@pytest.mark.parametrize("target", [".", "new", "one.safetensors"])
def test_a_mount_that_cannot_rename(serve, mishap, tmp_path, out, target):
    address = serve(write(tmp_path / "source", SHARDS, 2)).address
    message = refused("pull", address, "-o", target, cwd=out, env=mishap(lacks="rename"))
    assert "renaming fails there" in message
    assert not os.listdir(out)


@pytest.mark.parametrize("name", [SINGLE, "model.fp16.safetensors"])
def test_a_shard_stays_while_another_index_names_it(serve, tmp_path, out, name):
    variant = "model.safetensors.index.fp16.json"
    own = {variant: "2.fp16.safetensors", INDEX: SHARDS[1]}
    for index, shard in own.items():
        write(out, [SHARDS[0], shard], 1, index)
    replaced = INDEX if name == SINGLE else variant
    kept = {k: v for k, v in tree(out).items() if k not in (replaced, own[replaced])}
    source = write(tmp_path / "source", [name], 2)
    pull(serve(source).address, "-o", out)
    assert tree(out) == kept | tree(source)


def test_an_index_that_names_the_single_file_is_served(serve, tmp_path, out):
    names = [SINGLE, "x.safetensors"]
    source = write(tmp_path / "source", names, 2)
    write(out, names, 1)
    assert pull(serve(source).address, "-o", out)["tensors"] == 4
    assert tree(out) == tree(source)


def test_a_folder_with_both_forms_loses_neither(serve, out):
    before = tree(write(write(out, SHARDS, 1), [SINGLE], 2))
    pull(serve(out).address, "-o", out)
    assert "would load instead" in refused("pull", serve(out / INDEX).address, "-o", out)
    assert tree(out) == before


def test_a_variant_does_not_overwrite_a_models_shard(serve, tmp_path, out):
    before, variant = tree(write(out, SHARDS, 1)), "model.safetensors.index.fp16.json"
    source = write(tmp_path / "source", [SHARDS[0], "2.fp16.safetensors"], 2, variant)
    assert f"overwrite {SHARDS[0]}" in refused("pull", serve(source).address, "-o", out)
    assert tree(out) == before


@pytest.mark.parametrize("shard", [SHARDS[1], SINGLE])
def test_one_shard_repairs_a_folder(serve, tmp_path, out, shard):
    source = write(tmp_path / "source", [SHARDS[0], shard], 1)
    (write(out, [SHARDS[0], shard], 1) / shard).write_text("damaged")
    pull(serve(source / shard).address, "-o", out)
    assert tree(out) == tree(source)


def test_a_whole_model_replaces_the_shard_of_its_name_and_the_rest(serve, tmp_path, out):
    write(out, [SINGLE, "x.safetensors"], 1)
    source = write(tmp_path / "source", [SINGLE], 2)
    pull(serve(source).address, "-o", out)
    assert tree(out) == tree(source)
