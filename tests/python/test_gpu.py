# SPDX-License-Identifier: Apache-2.0
"""Tensors on a CUDA GPU, and their streams. Every test skips without one."""

import gc
import os
import sys
import threading

import numpy as np
import pytest
from support import PATIENCE, eventually

import tensorrail as trl

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
pytestmark = pytest.mark.skipif(not trl.devices(), reason="there is no CUDA GPU")
both_rails = pytest.mark.parametrize("rails", ["shm", "tcp"])

COUNT = 1 << 20
LONG = 1_000_000_000  # GPU cycles: about half a second


@pytest.fixture
def torch(node):
    torch = pytest.importorskip("torch")
    # Loading a kernel waits for those that run, which would hide a race.
    warm = torch.zeros(COUNT, device="cuda")
    torch.cuda._sleep(1)
    warm.fill_(1).add_(1).clone().sum().item()
    node.register(warm).release()
    return torch


@pytest.fixture
def echo(peer, other):
    """Takes a tensor to the other process's GPU and back."""

    @other
    def _(state):
        state.node.serve("echo", lambda call: trl.Reply(b"", call.attachments), device="cuda:0")

    return lambda tensor: peer.call("echo", b"", [tensor], device="cuda").wait().attachments[0]


@both_rails
def test_torch_on_the_gpu(torch, echo):
    for dtype in torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64:
        for shape in (3, 5), (700, 900), (0, 4):
            sent = (10 * torch.randn(shape, device="cuda")).to(dtype)
            got = echo(sent)
            view = torch.from_dlpack(got)
            assert (got.device, view.dtype, view.shape) == ("cuda:0", dtype, shape)
            assert not sent.numel() or view.data_ptr() == got.address
            assert torch.equal(view.view(torch.uint8), sent.view(torch.uint8))
    weight = torch.nn.Linear(64, 64, device="cuda").weight
    assert torch.equal(torch.from_dlpack(echo(weight)), weight)
    with pytest.raises(BufferError, match="DLPack"):
        memoryview(echo(weight))
    with pytest.raises(trl.InvalidError, match="not contiguous"):
        echo(weight.T)


def test_blocks_on_the_gpu_and_pinned_memory(torch, peer, other):
    ticket = other(lambda state: state.node.register(np.arange(1000)).grant().ticket)
    order = torch.randperm(1000, device="cuda")
    blocks = 8 * torch.stack([torch.arange(1000, device="cuda"), order, torch.ones_like(order)]).T
    for out in torch.zeros_like(order), torch.zeros(1000, dtype=torch.int64).pin_memory():
        peer.read(out, ticket, blocks).wait()
        assert torch.equal(out.cpu(), order.cpu())


def sink(other):
    """A grant in the other process, whose distinct values `landed` gives."""

    def grant(state):
        state.array = np.full(COUNT, -1, "f4")
        state.peer = state.node.accept(PATIENCE)
        return state.node.register(state.array).grant(write=True).ticket

    return other(grant)


def landed(state):
    return np.unique(state.array).tolist()


@both_rails
@pytest.mark.parametrize(
    "way",
    [
        "write",
        "many",
        "address",
        "storage",
        "named stream",
        "channel",
        "rendezvous",
        "call",
        "grant",
    ],
)
def test_a_tensor_that_a_side_stream_still_writes_arrives_final(torch, node, peer, other, way):
    ticket, tensor, side = sink(other), torch.zeros(COUNT, device="cuda"), torch.cuda.Stream()
    region = node.register(tensor.untyped_storage() if way == "storage" else tensor)
    if way == "address":
        region = node.register(tensor.data_ptr(), tensor.nbytes, owner=tensor)
    assert region.device == "cuda:0"

    @other
    def _(state):
        state.node.serve("put", lambda call: np.copyto(state.array, call.attachments[0]))

    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG)
        tensor.fill_(7)
        if way in ("write", "address", "storage"):
            op = peer.write(region, ticket)
        elif way == "many":
            op = peer.write_many([(np.full(1, 7, "f4"), ticket), (region, ticket)])
        elif way == "channel":
            op = peer.channel().send(tensor)
        elif way == "rendezvous":
            op = node.send("key", tensor)
        elif way == "call":
            op = peer.call("put", attachments=[tensor])
        elif way == "grant":
            op, ticket = None, region.grant().ticket
    if way == "named stream":
        op = peer.write(region, ticket, stream=side)
    assert side.query() == (way == "grant"), "only a grant waits for the stream"

    @other
    def _(state):
        if way == "channel":
            state.peer.channel().recv(state.array).wait()
        elif way == "rendezvous":
            state.peer.recv("key", out=state.array).wait()
        elif way == "grant":
            state.peer.read(state.array, ticket).wait()

    if op:
        op.wait()
    assert other(landed) == [7]


def test_without_its_stream_the_old_values_arrive(torch, node, peer, other):
    """So the test above can fail."""
    ticket, tensor, side = sink(other), torch.zeros(COUNT, device="cuda"), torch.cuda.Stream()
    region = node.register(tensor)
    torch.cuda.synchronize()
    peer.write(region, ticket).wait()
    with torch.cuda.stream(side):
        torch.cuda._sleep(4 * LONG)
        tensor.fill_(7)
        peer.write(region, ticket, stream=False).wait()
    assert other(landed) == [0]
    side.synchronize()


def test_a_read_lands_after_the_kernels_queued_before_it(torch, node, peer, other):
    ticket, tensor = sink(other), torch.zeros(COUNT, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(LONG)
        tensor.fill_(7)
        peer.read(tensor, ticket).wait()
    torch.cuda.synchronize()
    assert (tensor == -1).all()


@both_rails
def test_many_layers_of_permuted_views_and_storages(torch, node, peer, other):
    layers, pages, page = 16, 32, 8192

    @other
    def tickets(state):
        state.cache = [
            state.node.register(state.node.alloc(pages * page, device="cuda:0"))
            for _ in range(layers)
        ]
        ranges = [(9 * page, page), (2 * page, page)]
        return [layer.grant(write=True, ranges=ranges).ticket for layer in state.cache]

    def cache(make):
        return [
            make((pages, 2, page // 2), dtype=torch.uint8, device="cuda") for _ in range(layers)
        ]

    sent, back = (
        cache(lambda *shape, **options: torch.randint(1, 255, *shape, **options)),
        cache(torch.zeros),
    )
    views = [node.register(layer.permute(1, 0, 2)) for layer in sent]
    storages = [node.register(layer[:, 1].untyped_storage()) for layer in back]
    blocks = torch.tensor([(5 * page, 0, page, 2, 3 * page, page)], device="cuda")
    peer.write_many([(*pair, blocks) for pair in zip(views, tickets, strict=True)]).wait()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(LONG // 4)
        back[-1].zero_()  # the read must land after this
        peer.read_many(zip(storages, tickets, strict=True)).wait()
    torch.cuda.synchronize()
    for ours, theirs in zip(sent, back, strict=True):
        assert torch.equal(theirs[:2], ours[[5, 8]])
        assert not theirs[2:].any()
    with pytest.raises(trl.InvalidError, match="not cpu"):
        node.register(sent[0].data_ptr(), page, device="cpu")


@both_rails
@pytest.mark.parametrize("way", ["write", "many", "grant", "notify"])
def test_a_copy_from_pageable_memory_is_not_overtaken(torch, node, peer, other, way):
    """Its call returns once the driver has staged the bytes, before they are on the GPU."""
    ticket, tensor, sevens = sink(other), torch.zeros(1024, device="cuda"), torch.full((1024,), 7.0)
    region = node.register(tensor)
    lent = region.grant().ticket
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(LONG // 4)
        tensor.copy_(sevens, non_blocking=True)
        if way == "write":
            peer.write(region, ticket).wait()
        elif way == "many":
            peer.write_many([(region, ticket)]).wait()
        elif way == "grant":
            lent = region.grant().ticket
        else:
            peer.notify(b"ready").wait()
    assert side.query()
    if way in ("grant", "notify"):
        other(lambda state: state.peer.read(state.array, lent).wait())
    assert other(landed) == [-1, 7]


def test_a_reply_follows_its_handlers_stream(torch, node, peer, other):
    def produce(call):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.zeros(COUNT, device="cuda")
            torch.cuda._sleep(LONG)
            return trl.Reply(attachments=[tensor.fill_(7)])

    node.serve("produce", produce)

    @other
    def values(state):
        reply = state.node.accept(PATIENCE).call("produce").wait()
        return np.unique(reply.attachments[0]).tolist()

    assert values == [7]


@both_rails
@pytest.mark.parametrize("side", [False, True])
@pytest.mark.parametrize(
    "way", ["write", "numpy", "channel", "rendezvous", "call", "grant", "load"]
)
def test_pinned_memory_that_a_copy_still_fills_arrives_final(torch, node, peer, other, way, side):
    ticket, sevens = sink(other), torch.full((COUNT,), 7.0, device="cuda")
    pinned, stream = torch.zeros(COUNT).pin_memory(), torch.cuda.default_stream()
    other(lambda state: state.node.serve("put", lambda c: np.copyto(state.array, c.attachments[0])))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream() if side else stream):
        torch.cuda._sleep(LONG // 4)
        pinned.copy_(sevens, non_blocking=True)
        if way == "grant":
            op, ticket = None, node.register(pinned).grant().ticket
        elif way == "load":
            op = peer.write(node.register(pinned).load(), ticket)
        elif way == "channel":
            op = peer.channel().send(pinned)
        elif way == "rendezvous":
            op = node.send("key", pinned)
        elif way == "call":
            op = peer.call("put", attachments=[pinned])
        else:
            op = peer.write(pinned.numpy() if way == "numpy" else pinned, ticket)
    assert stream.query() == (way in ("grant", "load")), "a post does not block"

    @other
    def _(state):
        if way == "channel":
            state.peer.channel().recv(state.array).wait()
        elif way == "rendezvous":
            state.peer.recv("key", out=state.array).wait()
        elif way == "grant":
            state.peer.read(state.array, ticket).wait()

    if op:
        op.wait()
    assert other(landed) == [7]


def test_a_read_into_pinned_memory_waits_for_the_copy_from_it(torch, peer, other):
    ticket, pinned = sink(other), torch.full((COUNT,), 7.0).pin_memory()
    copy = torch.zeros(COUNT, device="cuda")
    torch.cuda._sleep(LONG // 4)
    copy.copy_(pinned, non_blocking=True)
    peer.read(pinned, ticket).wait()
    assert (copy == 7).all()
    assert (pinned == -1).all()


@both_rails
@pytest.mark.parametrize("way", ["notify", "write", "channel", "rendezvous", "call", "thread"])
def test_a_peer_is_told_only_once_granted_memory_is_final(torch, node, peer, other, way):
    theirs, cache = sink(other), torch.zeros(COUNT, device="cuda")
    ticket = node.register(cache).grant().ticket

    @other
    def _(state):
        state.node.serve("ready", lambda call: state.peer.read(state.array, ticket).wait() and None)

    stream = torch.cuda.default_stream() if way == "thread" else torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(LONG // 4)
        cache.fill_(7)
        if way == "notify":
            peer.notify(b"ready")
        elif way == "write":
            peer.write(b"....", theirs, notify=b"ready")
        elif way == "channel":
            peer.channel().send(b"ready")
        elif way == "rendezvous":
            node.send("ready", None)
        elif way == "call":
            op = peer.call("ready")
        else:  # one that has never used CUDA
            thread = threading.Thread(target=peer.notify, args=(b"ready",))
            thread.start()
            thread.join()
    assert not stream.query(), "a post does not block"

    @other
    def _(state):
        if way == "call":
            return
        if way == "channel":
            state.peer.channel().recv(bytearray(5)).wait()
        elif way == "rendezvous":
            state.peer.recv("ready").wait()
        else:
            state.node.next_notification(PATIENCE)
        state.peer.read(state.array, ticket).wait()

    if way == "call":
        op.wait()
    assert other(landed) == [7]


@pytest.mark.parametrize("answer", [lambda: b"ready", lambda: trl.Reply(b"ready")])
def test_a_reply_waits_for_granted_memory(torch, node, peer, other, answer):
    sink(other)
    cache = torch.zeros(COUNT, device="cuda")
    ticket = node.register(cache).grant().ticket

    def prepare(call):
        torch.cuda._sleep(LONG // 4)
        cache.fill_(7)
        return answer()

    node.serve("prepare", prepare)

    @other
    def _(state):
        state.peer.call("prepare").wait()
        state.peer.read(state.array, ticket).wait()

    assert other(landed) == [7]


def test_what_need_not_follow_the_stream_does_not(torch, node, peer, other):
    ticket, pinned = sink(other), torch.zeros(COUNT).pin_memory()
    grant = node.register(torch.zeros(COUNT, device="cuda")).grant()
    other(lambda state: state.node.serve("ping", lambda call: None))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(4 * LONG)
        peer.notify(b"", stream=False).wait()
        peer.call("ping", stream=False).wait()
        peer.write(pinned, ticket, stream=False).wait()
        peer.write(np.zeros(COUNT, "f4"), ticket).wait()
        grant.revoke()
        peer.notify(b"").wait()
    named = peer.notify(b"", stream=stream)
    with pytest.raises(trl.PendingError):
        named.wait(0.05)
    assert not stream.query()
    named.wait()
    assert stream.query()


@both_rails
@pytest.mark.parametrize("way", ["default", "side", "none", "pinned"])
def test_a_handler_may_reuse_its_gpu_buffer(torch, node, peer, other, way):
    out, lock = torch.zeros(COUNT, device="cuda"), threading.Lock()
    stream = torch.cuda.Stream() if way == "side" else torch.cuda.default_stream()
    pinned = torch.zeros(COUNT).pin_memory()
    torch.cuda.synchronize()

    def fill(call):
        with lock, torch.cuda.stream(stream):
            torch.cuda._sleep(LONG // 100)
            out.fill_(call.body[0])
            if way == "pinned":
                return trl.Reply(attachments=[pinned.copy_(out, non_blocking=True)])
            if way == "none":
                stream.synchronize()
            return trl.Reply(attachments=[out], stream=False if way == "none" else None)

    node.serve("fill", fill)

    @other
    def values(state):
        caller = state.node.accept(PATIENCE)
        ops = [caller.call("fill", bytes([i])) for i in range(30)]
        return [np.unique(op.wait().attachments[0]).tolist() for op in ops]

    assert values == [[i] for i in range(30)]


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="every attachment is copied")
def test_a_fresh_gpu_tensor_is_not_copied(torch):
    kept = torch.ones(COUNT, device="cuda")
    gc.collect()
    before = torch.cuda.memory_allocated()
    reply = trl.Reply(attachments=[kept * 2, kept.detach()])
    assert torch.cuda.memory_allocated() == before + kept.nbytes
    assert reply.attachments[1].address != kept.data_ptr()


def test_pool_memory_is_not_reused_while_a_kernel_will_read_it(torch, node, peer, other):
    other(lambda state: [state.node.send("k", np.full(COUNT, i, "f4")).size for i in range(1, 6)])
    peer.recv("k", device="cuda:0").wait()
    with torch.cuda.stream(torch.cuda.Stream()):
        view = torch.from_dlpack(peer.recv("k", device="cuda:0").wait())
        address = view.data_ptr()
        torch.cuda._sleep(LONG)
        copy = view.clone()
        del view
    gc.collect()
    later = [peer.recv("k", device="cuda:0").wait() for _ in range(3)]
    torch.cuda.synchronize()
    assert (copy == 2).all()
    del later
    eventually(
        lambda: (
            address in [t.address for t in [node.alloc(4 * COUNT, device="cuda") for _ in range(8)]]
        )
    )


def test_cupy_on_a_side_stream(node, peer, other, echo):
    cupy = pytest.importorskip("cupy")
    source = """extern "C" __global__ void slow_fill(float *to, int count, long long cycles) {
        for (long long began = clock64(); clock64() - began < cycles;) {}
        for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = cycles ? 7 : 0;
    }"""
    fill = cupy.RawKernel(source, "slow_fill")
    ticket, array = sink(other), cupy.empty(COUNT, "f4")
    fill((1,), (256,), (array, np.int32(COUNT), np.int64(0)))
    region = node.register(array)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as side:
        fill((1,), (256,), (array, np.int32(COUNT), np.int64(LONG)))
        op = peer.write(region, ticket)
        assert not side.done
    op.wait()
    assert other(landed) == [7]
    got = echo(array.reshape(1024, -1))
    view = cupy.from_dlpack(got)
    assert (view.data.ptr, view.shape) == (got.address, (1024, 1024))
    assert (view.get() == 7).all()


def test_jax_on_the_gpu(node, peer, other, echo):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA support")
    for dtype in "float32", "bfloat16":
        sent = jax.numpy.arange(COUNT, dtype=dtype).reshape(1024, -1) + 1
        assert trl.as_tensor(sent).address == sent.unsafe_buffer_pointer()
        got = jax.numpy.from_dlpack(echo(sent))
        np.testing.assert_array_equal(np.asarray(got), np.asarray(sent), strict=True)
    ticket = sink(other)
    with pytest.raises(trl.AccessError, match="read-only"):
        peer.read(jax.numpy.zeros(COUNT, "float32"), ticket)
