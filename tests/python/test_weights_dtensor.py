# SPDX-License-Identifier: Apache-2.0
"""Weight sync between DTensors. One job of four ranks runs every case; each rank is both sides."""

import importlib.util
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tensorrail as trl
from tensorrail import distributed, weights

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="there is no torch")

RANKS = 4
SEEDS = range(12)


def run(*arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)


def test_the_fsdp2_example():
    result = run(Path(__file__).parents[2] / "examples" / "python" / "fsdp2_weight_sync.py")
    assert result.returncode == 0, result.stderr
    steps = re.findall(r"version (\d+): read (\d+) of (\d+) bytes, exact, loss (.*)", result.stdout)
    assert [int(step[0]) for step in steps] == list(range(1, 11))
    assert all(int(read) < 0.6 * int(whole) for _, read, whole, _ in steps)
    assert float(steps[-1][3]) < float(steps[0][3]) - 1


# ---- In each rank ----


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def random_sharding(chance, meshes, tensor):
    mesh = chance.choice(meshes)
    placements = [
        Shard(chance.randrange(tensor.ndim)) if chance.random() < 0.75 else Replicate()
        for _ in range(mesh.ndim)
    ]
    # A strided shard is one box where a later Shard splits it, as under FSDP2, and else several.
    if isinstance(first := placements[0], Shard) and chance.random() < 0.4:
        later = [mesh.size(i) for i in range(1, mesh.ndim) if placements[i] == first]
        factor = later[0] if len(later) == 1 else chance.choice([2, 3])
        if len(later) < 2:
            placements[0] = _StridedShard(first.dim, split_factor=factor)
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def random_shardings_agree_with_full_tensor(job, meshes):
    for seed in SEEDS:
        chance = random.Random(seed)
        torch.manual_seed(seed)
        cast = chance.choice([None, torch.bfloat16])
        values, source, target = {}, {}, {}
        for name in "abcdefghijkl":
            shape = [chance.choice([1, 2, 3, 5, 8, 13, 70]) for _ in range(chance.randint(1, 3))]
            values[name] = torch.randn(shape)
            source[name] = random_sharding(chance, list(meshes.values()), values[name])
            empty = torch.zeros(shape, dtype=cast)
            target[name] = random_sharding(chance, list(meshes.values()), empty)
        weights.publish(job.node, source, name="random", version=seed, dtype=cast)
        got = weights.pull(job.peers, target, name="random", version=seed)
        assert got.size == sum(local(tensor).nbytes for tensor in target.values())
        for name, value in values.items():
            case = seed, name, value.shape, source[name].placements, target[name].placements
            for tensor in source[name], target[name]:
                if tensor.device_mesh.get_coordinate() is not None:
                    assert tensor.full_tensor().equal(value.to(tensor.dtype)), case
        dist.barrier()


def network(seed):
    """Its sizes leave some ranks less than others, or nothing."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Embedding(37, 8), nn.Linear(8, 10), nn.Linear(10, 3), nn.Linear(3, 8), nn.Linear(8, 37)
    )
    model[4].weight = model[0].weight
    model.register_buffer("steps", torch.tensor(seed))
    return model


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"1": ColwiseParallel(), "2": RowwiseParallel()})


LAYOUTS = {
    "plain": lambda model, meshes: model,
    "FSDP2": lambda model, meshes: fully_shard(model, mesh=meshes["line"]),
    "HSDP": lambda model, meshes: fully_shard(model, mesh=meshes["square"]),
    "TP": lambda model, meshes: tensor_parallel(model, meshes["line"]),
    "FSDP2 over TP": lambda model, meshes: fully_shard(
        tensor_parallel(model, meshes["square"]["tp"]), mesh=meshes["square"]["dp"]
    ),
}


def every_layout_of_a_module_goes_to_every_other(job, meshes):
    workers = {name: lay_out(network(0).bfloat16(), meshes) for name, lay_out in LAYOUTS.items()}
    pullers = {name: weights.Puller(job.node, model) for name, model in workers.items()}
    for version, (layout, lay_out) in enumerate(LAYOUTS.items(), 1):
        trainer = lay_out(network(version), meshes)
        weights.publish(job.node, trainer, name="layouts", version=version, dtype=torch.bfloat16)
        expected = network(version).bfloat16().state_dict()
        for name, model in workers.items():
            got = pullers[name].pull(job.peers, name="layouts", version=version)
            assert got.size == sum(local(t).nbytes for t in (*model.parameters(), model.steps))
            for key, tensor in model.state_dict().items():
                assert whole(tensor).equal(expected[key]), (layout, name, key)
        dist.barrier()


def a_worker_under_fsdp2_computes_with_the_new_weights(job, meshes):
    """After a forward pass, FSDP2 keeps the root's parameters gathered."""
    worker, text = fully_shard(network(0), mesh=meshes["line"]), torch.arange(37)
    with weights.Puller(job.node, worker) as puller, torch.no_grad():
        for version in 1, 2, 3:
            weights.publish(job.node, network(version), name="forward", version=version)
            puller.pull(job.peers, name="forward", version=version)
            assert worker(text).equal(network(version)(text))


def pipeline_stages_that_are_sharded_make_one_model(job, meshes):
    stage, mesh = job.rank // 2, meshes["square"]["tp"]
    state = network(5).state_dict()
    held = {
        name: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)
        for name, tensor in state.items()
        if tensor.ndim and (name < "2") == (stage == 0)
    }
    weights.publish(job.node, held | {"steps": state["steps"]}, name="stages", version=1)
    weights.pull(job.peers, model := network(0), name="stages")
    assert all(tensor.equal(state[name]) for name, tensor in model.state_dict().items())
    with pytest.raises(weights.MismatchError, match=r"incomplete.*every rank"):
        weights.pull(job.peers[:3], model := network(0), name="stages")
    assert all(map(torch.equal, model.parameters(), network(0).parameters()))


def what_is_no_part_of_the_whole_is_refused(job, meshes):
    partial = DTensor.from_local(torch.ones(4), meshes["line"], [Partial()])
    with pytest.raises(trl.InvalidError, match=r"'w'.*Partial.*redistribute"):
        weights.publish(job.node, {"w": partial}, name="refused", version=1)
    with pytest.raises(trl.InvalidError, match=r"'w'.*Partial"):
        weights.pull(job.peers, {"w": partial})
    odd = DTensor.from_local(torch.ones(3), meshes["line"], [Shard(0)], shape=(8,), stride=(1,))
    with pytest.raises(trl.InvalidError, match=r"should hold \[2\], but it holds \[3\]"):
        weights.publish(job.node, {"w": odd}, name="refused", version=1)


def changes_to_a_dtensor_are_noticed(job, meshes):
    source = distribute_tensor(torch.ones(8), meshes["line"], [Shard(0)])
    target = distribute_tensor(torch.zeros(8), meshes["line"], [Replicate()]).requires_grad_()
    weights.publish(job.node, {"w": source}, name="lent", version=1, copy=False)
    loss = (target * target).sum()
    weights.pull(job.peers, {"w": target}, name="lent")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    dist.barrier()
    source.add_(1)
    with pytest.raises(weights.NotReadyError, match="without calling withdraw"):
        weights.pull(job.peers, {"w": target}, name="lent", wait=0)


def a_rank_of_another_job_is_refused(job, meshes):
    weights.publish(job.node, {"w": torch.ones(2)}, name="job", version=1)
    with trl.Node() as stranger:
        weights.publish(stranger, {"x": torch.ones(2)}, name="job", version=1, job="earlier")
        peers = [job.node.connect(node.address) for node in (job.node, stranger)]
        with pytest.raises(weights.NotReadyError, match="different jobs"):
            weights.pull(peers, {"w": torch.zeros(2), "x": torch.zeros(2)}, name="job", wait=0)


def replicas_that_have_drifted_apart_are_refused(job, meshes):
    trainer = fully_shard(network(1), mesh=meshes["square"])
    if job.rank == RANKS - 1:
        trainer[1].weight.data.to_local()[-1, -1] += 1
    weights.publish(job.node, trainer, name="drifted", version=1)
    with pytest.raises(weights.MismatchError, match=r"ranks 1 and 3 .* '1\.weight'"):
        weights.pull(job.peers, model := network(0), name="drifted")
    assert all(map(torch.equal, model.parameters(), network(0).parameters()))


CASES = [
    random_shardings_agree_with_full_tensor,
    every_layout_of_a_module_goes_to_every_other,
    a_worker_under_fsdp2_computes_with_the_new_weights,
    pipeline_stages_that_are_sharded_make_one_model,
    what_is_no_part_of_the_whole_is_refused,
    changes_to_a_dtensor_are_noticed,
    a_rank_of_another_job_is_refused,
    replicas_that_have_drifted_apart_are_refused,
]


@pytest.fixture(scope="module")
def finished_job(tmp_path_factory):
    return run(__file__, tmp_path_factory.mktemp("job") / "store")


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_on_four_ranks(finished_job, case):
    assert finished_job.stdout.count(f"passed {case};") == RANKS, finished_job.stderr


def test_uneven_shards_of_fsdp2_over_tensor_parallelism(finished_job):
    assert "passed eight ranks;" in finished_job.stdout, finished_job.stderr


def be_eight_ranks():
    """Some sizes come out differently only from eight up. Sharding needs no real process group."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    values = {f"w{size}": torch.arange(1.0, size + 1) for size in range(1, 20)}
    nodes = [trl.Node() for _ in range(8)]
    for rank, node in enumerate(nodes):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=len(nodes))
        dp, tp = f"dp{rank}", f"tp{rank}"  # or PyTorch's caches would give the last rank's mesh
        mesh, model = init_device_mesh("cpu", (4, 2), mesh_dim_names=(dp, tp)), nn.Module()
        for name, value in values.items():
            shard = distribute_tensor(value, mesh[tp], [Shard(0)], src_data_rank=None)
            model.register_parameter(name, nn.Parameter(shard))
        weights.publish(node, fully_shard(model, mesh=mesh[dp]), version=1, job="fake")
        dist.destroy_process_group()
    target = {name: torch.zeros_like(value) for name, value in values.items()}
    weights.pull([nodes[0].connect(node.address) for node in nodes], target)
    assert all(target[name].equal(value) for name, value in values.items())
    print("passed eight ranks;")


def be_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    meshes = {
        "line": init_device_mesh("cpu", (4,)),
        "square": init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")),
        "cube": init_device_mesh("cpu", (2, 1, 2)),
        "three": DeviceMesh("cpu", [1, 2, 3]),
    }
    with distributed.connect() as job:
        for case in CASES:
            case(job, meshes)
            dist.barrier()
            print(f"passed {case.__name__};", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )
    from torch.distributed.tensor.placement_types import _StridedShard

    torch.multiprocessing.start_processes(be_rank, (sys.argv[1],), RANKS, start_method="fork")
    be_eight_ranks()
