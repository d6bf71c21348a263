# SPDX-License-Identifier: Apache-2.0
"""vLLM with no weights on its disk gives the tokens of an instance that loaded them from one."""

import contextlib
import secrets
import shutil
import subprocess

import pytest
from engines import Vllm
from network import CLIENT, Host
from prompts import GPT2, SMOLLM, VARIED, assert_same, reference
from safetensors.numpy import load_file
from server import HERE, PROGRAMS, Call, RefusedError, environment

import tensorrail as trl
from tensorrail import weights

SECRET = secrets.token_hex(16)


def save_files(host, origin, folder):
    command = [*host.enter, PROGRAMS / "python", "-m", "tensorrail.vllm", folder]
    return subprocess.run(command, env=environment(**origin), capture_output=True, text=True)


@contextlib.contextmanager
def started_from(origin, name, model, folder, ranks=1):
    """`origin` has the variables that lead to the source."""
    options = ["--weight-transfer-config.backend", "tensorrail"]
    variables = origin | {"VLLM_SERVER_DEV_MODE": "1"}
    with Host() as host:
        server = Vllm(name, host, model, ranks=ranks, options=options, variables=variables)
        server.command[:3] = PROGRAMS / "python", "-m", "tensorrail.vllm", folder, "--serve"
        with server:
            server.wait_until_up()
            assert not list(folder.glob("*.safetensors"))
            yield server


def assert_original(server, model):
    expected = reference(Vllm, model)
    assert_same(server.ask(VARIED), [expected[prompt] for prompt in VARIED])


def train(host, server, output):
    url = f"http://{server.host.address}:{server.port}"
    command = [*host.enter, PROGRAMS / "python", HERE / "trainer.py", SMOLLM.path, url, output]
    job = environment(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500", WORLD_SIZE="2")
    ranks = [subprocess.Popen(command, env=job | {"RANK": rank}) for rank in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]


def test_start_from_serve_and_follow_a_sharded_trainer(tmp_path):
    with contextlib.ExitStack() as stack:
        host = stack.enter_context(Host())
        address = f"{host.address}:7000"
        command = [*host.enter, PROGRAMS / "tensorrail", "serve", SMOLLM.path, "--listen", address]
        serve = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(serve.terminate)
        origin = {"TENSORRAIL_ADDRESS": serve.stdout.readline().strip()}
        server = stack.enter_context(started_from(origin, "from-serve", SMOLLM, tmp_path / "empty"))
        serve.terminate()
        assert_original(server, SMOLLM)

        trained = SMOLLM._replace(path=shutil.copytree(tmp_path / "empty", tmp_path / "trained"))
        train(host, server, trained.path)
        answers = server.ask(VARIED)
        with Vllm("single-vllm-trained", host, trained) as fresh:
            fresh.wait_until_up()
            assert_same(answers, fresh.ask(VARIED))
        original = reference(Vllm, SMOLLM)
        assert [answer.tokens for answer in answers] != [original[p].tokens for p in VARIED]


class Publisher:
    """A trainer that has no vLLM, and calls the server's routes itself."""

    def __init__(self, node):
        self.node, self.version = node, 0
        self.origin = {"TENSORRAIL_ADDRESS": node.address, "TENSORRAIL_SECRET": SECRET}
        self.tensors = load_file(GPT2.path / "model.safetensors")
        self.halved = {name: tensor * 0.5 for name, tensor in self.tensors.items()}
        self.files = {file.name: file.read_bytes() for file in GPT2.path.glob("*.json")}

    def publish(self, tensors):
        self.version += 1
        weights.publish(self.node, tensors, version=self.version, files=self.files)

    def introduce(self, **options):
        info = {"address": self.node.address, **options}
        Call(self.server, "/init_weight_transfer_engine", {"init_info": info}).text()

    def update(self, tensors=None, info=None):
        if tensors:
            self.publish(tensors)
        info = {"version": self.version} if info is None else info
        Call(self.server, "/start_weight_update", {}).text()
        Call(self.server, "/update_weights", {"update_info": info}).text()
        Call(self.server, "/finish_weight_update", {}).text()


@pytest.fixture(scope="class")
def publisher(request, tmp_path_factory):
    ranks, folder = request.cls.ranks, tmp_path_factory.mktemp("empty")
    with trl.Node(listen=f"{CLIENT}:0", secret=SECRET) as node:
        publisher = Publisher(node)
        publisher.publish(publisher.tensors)
        with started_from(publisher.origin, f"publisher-tp{ranks}", GPT2, folder, ranks) as server:
            publisher.server = server
            yield publisher


class TestTwoWorkers:
    ranks = 2

    def test_they_start_from_a_publisher(self, publisher):
        assert_original(publisher.server, GPT2)

    def test_an_update_replaces_every_weight(self, publisher):
        publisher.introduce()
        publisher.update(publisher.halved)
        with pytest.raises(AssertionError):
            assert_original(publisher.server, GPT2)
        publisher.update(publisher.tensors)
        assert_original(publisher.server, GPT2)

    # This is the last: after any error, vLLM reads the further workers' replies too late.
    def test_neither_takes_a_version_that_one_lacks(self, publisher):
        publisher.introduce(timeout=3)
        publisher.publish(publisher.halved)
        with pytest.raises(RefusedError, match=r"another worker.*version 1000"):
            publisher.update(info=[{"version": publisher.version}, {"version": 1000}])
        assert_original(publisher.server, GPT2)


class TestMistakes:
    ranks = 1

    def test_a_version_that_never_comes_leaves_the_model_alone(self, publisher):
        publisher.introduce(timeout=3)
        with pytest.raises(RefusedError, match="version 1000"):
            publisher.update(info={"version": 1000})
        assert_original(publisher.server, GPT2)

    def test_a_part_of_a_model_is_refused_unless_it_is_meant(self, publisher):
        def part(tensors):
            return {name: tensor for name, tensor in tensors.items() if ".3.mlp." not in name}

        publisher.introduce()
        with pytest.raises(RefusedError, match=r"h\.3\.mlp"):
            publisher.update(part(publisher.halved))
        assert publisher.version not in [w.version for w in weights.workers(publisher.node)]
        assert_original(publisher.server, GPT2)
        publisher.update(part(publisher.tensors), {"strict": False})
        assert_original(publisher.server, GPT2)

    def test_an_update_that_fails_halfway_is_undone(self, publisher):
        name = "transformer.h.3.ln_1.weight"
        publisher.introduce()
        with pytest.raises(RefusedError):
            publisher.update(publisher.halved | {name: publisher.halved[name][:-1]})
        assert_original(publisher.server, GPT2)
        with pytest.raises(RefusedError, match="do not resume"):
            publisher.update(info={"atomic": False})
        publisher.update(publisher.tensors)
        assert_original(publisher.server, GPT2)

    def test_a_head_that_the_config_would_drop_is_refused(self, publisher):
        embeddings = publisher.tensors["transformer.wte.weight"]
        publisher.introduce()
        with pytest.raises(RefusedError, match="tie_word_embeddings"):
            publisher.update(publisher.halved | {"lm_head.weight": embeddings})
        assert_original(publisher.server, GPT2)
        publisher.update(publisher.tensors | {"lm_head.weight": embeddings})
        assert_original(publisher.server, GPT2)

    def test_a_trainer_may_restart_at_its_address(self, publisher):
        address = f"{CLIENT}:7000"
        for tensors in publisher.halved, publisher.tensors:
            with trl.Node(listen=address, secret=SECRET) as trainer:
                weights.publish(trainer, tensors, version=1)
                if tensors is publisher.halved:
                    publisher.introduce(address=address)
                publisher.update(info={"version": 1})
        assert_original(publisher.server, GPT2)

    def test_a_misspelt_option_is_named(self, publisher):
        with pytest.raises(RefusedError, match="no option 'timout'"):
            publisher.introduce(timout=3)

    def test_another_models_files_are_not_overwritten(self, publisher, tmp_path):
        (tmp_path / "config.json").write_text("{}")
        saved = save_files(publisher.server.host, publisher.origin, tmp_path)
        assert saved.returncode == 1
        assert "config.json differs" in saved.stderr
        assert [file.read_text() for file in tmp_path.iterdir()] == ["{}"]
