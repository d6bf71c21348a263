# SPDX-License-Identifier: Apache-2.0
"""torch.distributed. One test starts this file under torchrun, as each rank of a job."""

import ctypes
import importlib.util
import math
import os
import socket
import subprocess
import sys

import pytest
from isolated import SECOND_ADDRESS, run_isolated

import tensorrail as trl
from tensorrail import distributed, weights

RANKS = 3


@pytest.mark.carries(2 * 8 * 8 * 4)
def test_under_torchrun():
    if not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    master = [f"--master-addr={SECOND_ADDRESS}", "--master-port=29500"]
    output = run_isolated(*launcher, *master, __file__, GLOO_SOCKET_IFNAME="lo")
    assert [output.count(f"passed {case.__name__};") for case in CASES] == [RANKS] * len(CASES)


def test_the_nccl_settings_name_the_packaged_plugin():
    settings = distributed.nccl_env()
    assert os.path.dirname(settings["NCCL_NET_PLUGIN"]).endswith("tensorrail")
    plugin = ctypes.CDLL(settings["NCCL_NET_PLUGIN"])
    assert (
        ctypes.c_char_p.in_dll(plugin, "ncclNetPlugin_v10").value.decode() == settings["NCCL_NET"]
    )
    script = 'eval "$("$0" -m tensorrail.distributed nccl-env)" && env'
    done = subprocess.run(["sh", "-c", script, sys.executable], capture_output=True, text=True)
    assert {f"{name}={value}" for name, value in settings.items()} <= set(done.stdout.splitlines())
    assert done.stderr == ""


def exchange(torch, mesh):
    sends = [
        mesh.node.send(f"to {to}", torch.tensor([mesh.rank, to])) for to in range(len(mesh.peers))
    ]
    for rank, peer in enumerate(mesh.peers):
        assert torch.from_dlpack(peer.recv(f"to {mesh.rank}").wait()).tolist() == [rank, mesh.rank]
    for send in sends:
        send.wait()


def every_rank_reaches_every_rank(torch, dist):
    with distributed.connect() as mesh, distributed.connect(rails="tcp") as second:
        assert (mesh.rank, len(mesh.peers)) == (dist.get_rank(), RANKS)
        assert mesh.node.address.startswith("127.0.0.1:")
        assert [rail.name for rail in second.node.rails()] == ["tcp"]
        exchange(torch, mesh)
        exchange(torch, second)
        dist.barrier()
    assert mesh.node.closed


def weights_sync_between_ranks(torch, dist):
    torch.manual_seed(dist.get_rank())
    model = torch.nn.Linear(8, 8)
    with distributed.connect() as mesh:
        if mesh.rank == 0:
            weights.publish(mesh.node, model, version=1)
        else:
            weights.pull(mesh.peers[0], model, version=1)
        outputs = [torch.empty(8) for _ in range(RANKS)]
        dist.all_gather(outputs, model(torch.ones(8)).detach())
    assert all(output.equal(outputs[0]) for output in outputs)


def a_subgroup(torch, dist):
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        with pytest.raises(trl.InvalidError, match="not in the group"):
            distributed.connect(group)
        return
    with distributed.connect(group) as mesh:
        assert (mesh.rank, len(mesh.peers)) == (dist.get_rank() - 1, 2)
        exchange(torch, mesh)
        dist.barrier(group)


def ranks_on_several_hosts_listen_towards_the_master(torch, dist):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: f"host{dist.get_rank()}")
        with distributed.connect() as mesh:
            assert mesh.node.address.startswith(f"{SECOND_ADDRESS}:")
            exchange(torch, mesh)
            dist.barrier()


def one_ranks_failure_reaches_all(torch, dist):
    failing = dist.get_rank() == 1
    with pytest.raises(trl.Error, match="pigeon" if failing else "rank 1 .*pigeon"):
        distributed.connect(rails="pigeon" if failing else "auto")
    distributed.connect(timeout=math.inf).close()


def an_absent_rank_is_named(torch, dist):
    group = dist.new_group([0, 1])
    if dist.get_rank() == 0:
        with pytest.raises(trl.DeadlineError, match=r"\[1\]"):
            distributed.connect(group, timeout=0.2)


CASES = [
    every_rank_reaches_every_rank,
    weights_sync_between_ranks,
    a_subgroup,
    ranks_on_several_hosts_listen_towards_the_master,
    one_ranks_failure_reaches_all,
    an_absent_rank_is_named,
]


def main():
    import torch
    import torch.distributed as dist

    with pytest.raises(trl.InvalidError, match="init_process_group"):
        distributed.connect()
    dist.init_process_group("gloo")
    for case in CASES:
        case(torch, dist)
        dist.barrier()
        print(f"passed {case.__name__};", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
