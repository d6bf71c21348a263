# SPDX-License-Identifier: Apache-2.0
"""`pull` against another implementation of the server, which it does not trust."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import BIN, preloading, pull, refused, tree


@pytest.fixture
def fake(listen, model):
    linked = subprocess.check_output(["ldd", BIN], text=True)
    if "libtsan" in linked:
        pytest.skip("Python cannot load a library built with ThreadSanitizer")
    library = re.search(r"libtensorrail\S* => (.*) \(", linked)[1]
    script = Path(__file__).with_name("fake_server.py")

    def start(*names, weights=1, refusal=None, path=model):
        files = dict.fromkeys(names, str(path))
        plan = {"files": files, "about": {"folder": True, "weights": weights}, "refusal": refusal}
        args = script, library, json.dumps(plan)
        return listen(*args, program=sys.executable, env=preloading()).address

    return start


def test_the_c_api_is_enough(fake, model, out):
    pull(fake("a.safetensors", "b/config.json"), "-o", out)
    assert tree(out) == dict.fromkeys(["a.safetensors", "b/config.json"], model.read_bytes())


@pytest.mark.parametrize(
    ("names", "changes", "words"),
    [
        (["../escaped.safetensors"], {}, "not safe"),
        (["a\x1b.safetensors"], {}, "not safe"),
        (["sitecustomize.py"], {}, "not a model's name"),
        ([".config/a.safetensors"], {}, "not a model's name"),
        (["link/escaped.safetensors"], {}, "Not a directory"),
        (["a.safetensors", "../config.json"], {}, "not safe"),
        (["a.safetensors", "a.py\0/config.json"], {}, "not safe"),
        (["a.safetensors", "link/config.json"], {}, "Not a directory"),
        (["a.safetensors", ".tensorrail-swap/new/config.json"], {}, "not safe"),
        (["a.safetensors", "a.safetensors/config.json"], {}, "Not a directory"),
        (["sitecustomize.py"], {"weights": 0}, "has only sitecustomize.py"),
        (["a.safetensors"], {"weights": 2}, "too few"),
        (["a.safetensors"], {"weights": -1}, "too few"),
        (["a.index.json", "b.safetensors"], {"weights": 2}, "not a valid index"),
        (["a.safetensors"], {"path": __file__}, "not a safetensors file"),
        (["a.safetensors"], {"refusal": "\x1b[2J"}, "did not confirm"),
    ],
)
def test_a_bad_server_writes_nothing(fake, tmp_path, out, names, changes, words):
    (out / "link").symlink_to("..")
    message = refused("pull", fake(*names, **changes), "-o", out)
    assert words in message
    assert "\x1b" not in message
    assert os.listdir(out) == ["link"]
    assert sorted(os.listdir(tmp_path)) == ["model.safetensors", "out"]


@pytest.mark.parametrize("name", ["a\x9b2J.safetensors", ".git/hooks/x", "sitecustomize.py"])
def test_a_new_folder_gets_no_odd_name(fake, out, name):
    message = refused("pull", fake(name), "-o", out / "new")
    assert "not safe" in message or "not a model's name" in message
    assert message.rstrip().isprintable()
    assert not os.listdir(out)


def test_files_that_could_be_run_are_left_out(fake, out):
    names = ["sitecustomize.py", "a.pth", "pytorch_model.bin", ".docker/config.json", "Makefile"]
    pull(fake("a.safetensors", *names), "-o", out)
    assert os.listdir(out) == ["a.safetensors"]


def test_an_absolute_name_writes_nothing(fake, tmp_path, out):
    address = fake("a.safetensors", str(tmp_path / "config.json"))
    assert "not safe" in refused("pull", address, "-o", out, "--include", tmp_path / "config.json")
    assert not (tmp_path / "config.json").exists()
