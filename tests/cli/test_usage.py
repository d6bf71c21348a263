# SPDX-License-Identifier: Apache-2.0
"""Arguments, exit codes and `info`."""

import json
import os
import subprocess

import pytest
from harness import BIN, PATIENCE, ROOT, refused, run, write_shards


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([], "Usage"),
        (["fetch"], 'no command "fetch"'),
        (["serve"], "needs its PATH"),
        (["pull"], "needs its ADDRESS"),
        (["pull", "a", "--verify", "--no-verify"], "not both"),
        (["pull", "a", "--share", "--no-verify"], "leave out --no-verify"),
        (["pull", "a", "--share", "-o", "b", "--device", "emulated"], "leave out --device"),
        (["pull", "a", "--listen", "127.0.0.1:0"], "goes with --share"),
        (["pull", "a", "--advertise", "localhost"], "goes with --share"),
        (["pull", "a", "b"], "takes one ADDRESS"),
        (["pull", "a", "-o"], "-o needs a value"),
        (["pull", "a", "-o", ""], "is empty"),
        (["pull", "a", "--size", "1"], "no option --size"),
        (["pull", "a", "--timeout", "nan"], "give seconds"),
        (["pull", "a", "--device", "gpu"], "cuda:N"),
        (["info", "--colour"], "no option --colour"),
        (["bench", "--op", "fly"], "pingpong"),
        (["bench", "--size", "-1"], "whole number"),
        (["bench", "--size", "1.5M"], "whole number"),
        (["bench", "--size", "99999999999999999999G"], "whole number"),
        (["bench", "--size", "1G", "--blocks", "1M"], "at most"),
        (["bench", "--op", "send", "--blocks", "2"], "write or read"),
        (["bench", "a", "--listen", "127.0.0.1:0"], "not both"),
        (["check", "a", "--listen", "127.0.0.1:0"], "not both"),
        (["check", "--size", "1K"], "from 1 MiB"),
        (["check", "--only", "speed"], "none of the checks: path bandwidth"),
    ],
)
def test_wrong_usage(args, words):
    assert words in refused(*args, status=2)


@pytest.mark.parametrize("command", ["info", "serve", "pull", "bench", "check"])
def test_help(command):
    assert command in run("--help").stdout
    assert run(command, "--help").stdout.startswith(f"Usage: tensorrail {command}")


def test_info_explains_every_rail():
    info = json.loads(run("info", "--json").stdout)
    text = run("info").stdout
    assert run("--version").stdout == f"tensorrail {info['version']}\n"
    assert info["cores"] == len(os.sched_getaffinity(0))
    assert info["same_host"] == ["shm"]
    assert info["between_hosts"]
    assert "shm" not in info["between_hosts"]
    assert info["gpus"] or info["no_gpu_reason"] in text
    assert {rail["name"].split(":")[0] for rail in info["rails"]} >= {"shm", "verbs", "tcp"}
    for rail in info["rails"]:
        words = rail["detail"] if rail["usable"] else rail["reason"]
        assert words
        assert words in text


def test_info_keeps_to_the_named_rails():
    info = json.loads(run("info", "--json", "--rails", "tcp").stdout)
    assert info["same_host"] == info["between_hosts"] == ["tcp"]
    assert "pigeon" in refused("info", "--rails", "pigeon")
    assert "absent0" in refused("info", "--rails", "verbs:absent0")


def test_a_result_that_cannot_be_printed_is_a_failure():
    with open("/dev/full", "w") as full:
        done = subprocess.run([BIN, "info"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert "standard output" in done.stderr


@pytest.mark.parametrize("source", ["a folder", "absent"])
def test_demo(tmp_path, source):
    if source == "a folder":
        write_shards(tmp_path / source)
    env = os.environ | {"TRL_PROGRAM": BIN, "MODEL": str(tmp_path / source)}
    done = subprocess.run(
        [ROOT / "examples" / "demo.sh"], env=env, capture_output=True, text=True, timeout=PATIENCE
    )
    assert (done.returncode == 0) == ("Verified" in done.stdout) == (source != "absent"), done


def test_the_settings_page_is_current():
    subprocess.run([ROOT / "scripts" / "settings_table.py", "--check", BIN], check=True)


def test_info_shows_settings_but_no_secret(monkeypatch):
    monkeypatch.setenv("TENSORRAIL_TIMEOUT", "7s")
    monkeypatch.setenv("TENSORRAIL_SECRET", "hush-hush-hush-hush")
    result = run("info", "--json")
    settings = {each["variable"]: each for each in json.loads(result.stdout)["settings"]}
    assert settings["TENSORRAIL_TIMEOUT"]["value"] == "7s"
    assert settings["TENSORRAIL_TIMEOUT"]["default"] == "30s"
    text = run("info").stdout
    assert " *TIMEOUT=7s " in text
    assert " LINGER=30s" in text
    assert "hush" not in text + result.stdout
    assert not result.stderr


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("TENSORRAIL_RAIL", "did you mean TENSORRAIL_RAILS?"),
        ("TENSORRAIL_TIMOEUT", "did you mean TENSORRAIL_TIMEOUT?"),
        ("tensorrail_checksum", "did you mean TENSORRAIL_CHECKSUM?"),
        ("TENSORRAIL_", "lists the settings"),
        ("TENSORRAIL_\x1b[2J" + "X" * 5000, "lists the settings"),
    ],
    ids=["short", "swapped", "lower", "empty", "hostile"],
)
def test_a_misspelt_variable_draws_a_warning(monkeypatch, name, words):
    monkeypatch.setenv(name, "hush")
    warning = run("info").stderr
    assert words in warning
    assert "hush" not in warning
    assert "\x1b" not in warning


def test_a_client_at_the_wrong_command_is_told(listen, model):
    served = listen("serve", model).address
    for command in ("bench", "check"):
        assert "belongs to `tensorrail serve`" in refused(command, served)
    bench = listen("bench", "--listen", "127.0.0.1:0").address
    assert "belongs to `tensorrail bench`" in refused("pull", bench)


def test_a_client_at_the_right_command_draws_no_warning(listen, model, monkeypatch):
    monkeypatch.setenv("TENSORRAIL_LOG", "warn")
    server = listen("serve", model)
    assert not run("pull", server.address).stderr
    server.terminate()
    assert "warn" not in server.communicate(timeout=PATIENCE)[1]
    assert not run("bench", "--size", "8", "--seconds", "0.01").stderr
