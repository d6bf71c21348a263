# SPDX-License-Identifier: Apache-2.0
"""Weight sync and the NCCL settings on a CUDA GPU. Every test skips without one."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

import tensorrail as trl
from tensorrail import distributed, weights

pytestmark = pytest.mark.skipif(not trl.devices(), reason="there is no CUDA GPU")

PATIENCE = 120  # seconds; only a hang reaches it
here = {}  # in each of the other processes


def start(expandable):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{expandable}"
    import torch

    torch.manual_seed(os.getpid())
    layers = [torch.nn.TransformerEncoderLayer(512, 8, dropout=0) for _ in range(6)]
    model = torch.nn.Sequential(torch.nn.Embedding(8000, 512), *layers, torch.nn.Linear(512, 8000))
    model[-1].weight = model[0].weight
    model.cuda()
    model[1].linear1.weight = torch.nn.Parameter(torch.randn(512, 2048, device="cuda").t() / 50)
    model.register_buffer("on_the_host", torch.rand(3))
    here.update(torch=torch, model=model, node=trl.Node(), stream=torch.cuda.Stream())
    torch.cuda.synchronize()
    segments = torch.cuda.memory_snapshot()
    assert {segment["is_expandable"] for segment in segments} == {expandable}
    return here["node"].address


def forward():
    return here["model"](here["torch"].arange(64, device="cuda").view(16, 4))


def withdraw():
    weights.withdraw(here["node"])


def train(version, options):
    """Its last step is still queued, on a side stream, when it publishes."""
    torch, model, node = here["torch"], here["model"], here["node"]
    with torch.cuda.stream(here["stream"]):
        model.zero_grad()
        forward().square().mean().backward()
        torch.cuda._sleep(200_000_000)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.sub_(parameter.grad.sign(), alpha=1e-3)
        weights.publish(node, model, version=version, **options)


def output():
    with here["torch"].no_grad():
        return forward().cpu().numpy().tobytes()


def pull(address, rails, version):
    before = output()
    with trl.Node(rails=rails) as node:
        pulled = weights.pull(node.connect(address), here["model"], version=version, checksum=True)
    assert output() != before
    return pulled, output()


@pytest.fixture(scope="module", params=[False, True], ids=["cudaMalloc", "expandable_segments"])
def pair(request):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as trainer, ProcessPoolExecutor(1, context) as puller:
        starts = [process.submit(start, request.param) for process in (trainer, puller)]
        address, _ = (started.result(PATIENCE) for started in starts)
        yield trainer, puller, address


@pytest.mark.parametrize("rails", ["shm", "tcp"])
@pytest.mark.parametrize("options", [{}, {"copy": False}, {"device": "cpu"}], ids=str)
def test_a_trained_model_gives_the_same_output(pair, rails, options):
    trainer, puller, address = pair
    trainer.submit(withdraw).result(PATIENCE)
    pulling = puller.submit(pull, address, rails, 5)
    trainer.submit(train, 5, options).result(PATIENCE)
    pulled, theirs = pulling.result(PATIENCE)
    same = theirs == trainer.submit(output).result(PATIENCE)
    assert same
    assert (pulled.rails, pulled.staged) == ((rails,), rails == "tcp" or "device" in options)


def many(value):
    return {str(i): here["torch"].full((1 << 20,), value, device="cuda") for i in range(16)}


def keep_publishing(copy):
    node, state, version = here["node"], many(0), 0
    while True:
        version += 1
        if not copy:
            weights.withdraw(node, name="raced")
        for tensor in state.values():
            tensor.fill_(version)
        weights.publish(node, state, name="raced", version=version, copy=copy)
        try:
            node.next_notification(0)
        except trl.DeadlineError:
            continue
        return weights.withdraw(node, name="raced")


def keep_pulling(address):
    peer, state, version = here["node"].connect(address), many(0), 0
    try:
        for _ in range(50):
            version = weights.pull(peer, state, name="raced", min_version=version + 1).version
            assert here["torch"].stack(list(state.values())).eq(version).all()
    finally:
        peer.notify(b"enough").wait()


@pytest.mark.parametrize("copy", [True, False], ids=["snapshot", "in_place"])
def test_no_pull_ends_on_a_mix_of_versions(pair, copy):
    trainer, puller, address = pair
    for side in puller.submit(keep_pulling, address), trainer.submit(keep_publishing, copy):
        side.result(PATIENCE)


NCCL_RANK = """
import sys, torch, torch.distributed as dist, tensorrail.distributed
rank = int(sys.argv[1])
dist.init_process_group("nccl", f"file://{sys.argv[2]}", rank=rank, world_size=2)
with tensorrail.distributed.connect() as mesh:
    tensor = torch.full((1 << 22,), rank + 1.0, device="cuda")
    dist.all_reduce(tensor)
    assert tensor.eq(3).all() and len(mesh.peers) == 2
print(open("/proc/self/maps").read())
dist.destroy_process_group()
"""


def test_nccl_loads_the_packaged_plugin(tmp_path):
    """Each rank has its own NCCL_HOSTID, so NCCL uses the network."""
    shell = ["sh", "-c", 'eval "$("$0" -m tensorrail.distributed nccl-env)" && exec "$0" "$@"']
    env, ranks = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "INFO"}, []
    for rank in "01":
        command = [*shell, sys.executable, "-c", NCCL_RANK, rank, tmp_path / "store"]
        with (tmp_path / rank).open("w") as log:
            ranks.append(subprocess.Popen(command, env=env | {"NCCL_HOSTID": rank}, stdout=log))
    try:
        statuses = [rank.wait(PATIENCE) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for rank, status in zip("01", statuses, strict=True):
        log = (tmp_path / rank).read_text()
        assert status == 0, log
        assert "via NET/Tensorrail" in log
        assert os.path.realpath(distributed.nccl_env()["NCCL_NET_PLUGIN"]) in log
