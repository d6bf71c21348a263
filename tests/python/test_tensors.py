# SPDX-License-Identifier: Apache-2.0
"""Each framework's tensors arrive as they were, or are refused."""

import array
import ctypes
import gc
import itertools
import mmap
import weakref

import numpy as np
import pytest

import tensorrail as trl


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def echo(peer, other):
    """Takes a tensor to the other process and back."""
    other(lambda state: state.node.serve("echo", lambda call: trl.Reply(b"", call.attachments)))
    return lambda tensor: peer.call("echo", attachments=[tensor]).wait().attachments[0]


class OnlyDLPack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


class OnlyLegacyDLPack(OnlyDLPack):
    def __init__(self, inner):
        super().__init__(inner)
        self.__dlpack__ = lambda stream=None: inner.__dlpack__()


@pytest.mark.parametrize("wrap", [lambda array: array, OnlyDLPack, OnlyLegacyDLPack])
def test_numpy(echo, wrap):
    for dtype in map(np.dtype, "?bBhHiIlLqQefdFD"):
        for shape in [(), (0,), (3, 0, 2), (1, 5), (40, 3, 50)]:
            sent = np.random.default_rng(0).integers(0, 100, shape).astype(dtype)
            assert not sent.size or trl.as_tensor(wrap(sent)).address == sent.ctypes.data
            got = echo(wrap(sent))
            assert (got.dtype, got.shape, got.nbytes) == (dtype.name, shape, sent.nbytes)
            for view in np.from_dlpack(got), np.asarray(got), np.from_dlpack(OnlyLegacyDLPack(got)):
                np.testing.assert_array_equal(view, sent, strict=True)
                assert not sent.size or view.ctypes.data == got.address


def test_the_standard_librarys_buffers(echo):
    assert bytes(echo(b"abc")) == b"abc"
    assert memoryview(echo(array.array("d", [1.5, 2]))).tolist() == [1.5, 2]
    assert memoryview(echo((ctypes.c_int16 * 2 * 2)((1, 2), (3, 4)))).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("wrap", [lambda array: array, OnlyDLPack])
def test_strided_arrays_are_refused(node, echo, wrap):
    square = np.arange(16).reshape(4, 4)
    overlapping = np.lib.stride_tricks.as_strided(square, (2, 2), (8, 8))
    for view in square[::2], square[:, 1:].T, square[::-1], overlapping, np.broadcast_to(1, (4,)):
        with pytest.raises(
            trl.InvalidError, match=r"not contiguous.*Register the buffer"
        ) as caught:
            node.register(wrap(view))
        assert "copy" not in str(caught.value)
    for view in square.T, square[::2]:
        with pytest.raises(trl.InvalidError, match="not contiguous"):
            echo(wrap(view))
    for view in square[1:3], square[2:3].T, square[::4], square[:0].T:
        np.testing.assert_array_equal(np.asarray(echo(wrap(view))), view, strict=True)


@pytest.mark.parametrize("kind", ["numpy", "dlpack", "torch"])
def test_a_permuted_view_is_registered_in_the_order_of_its_memory(node, peer, other, kind):
    ticket = other(lambda state: state.node.register(np.arange(48)).grant().ticket)
    for order in itertools.permutations(range(4)):
        base = np.zeros(50, np.int64)
        view = base[2:].reshape(2, 1, 4, 6).transpose(order)
        if kind != "numpy":
            view = (OnlyDLPack if kind == "dlpack" else pytest.importorskip("torch").from_numpy)(
                view
            )
        region = node.register(view)
        assert peer.read(region, ticket).wait() == region.size == 8 * 48
        assert base.tolist() == [0, 0, *range(48)]
    for scramble in [
        lambda: peer.read(view, ticket),
        lambda: peer.recv("key", out=region),
        lambda: node.send("key", region),
        lambda: peer.call("echo", attachments=[region]),
    ]:
        with pytest.raises(trl.InvalidError, match=r"not contiguous|permuted"):
            scramble()


def test_a_storage(node, peer, other, torch):
    ticket = other(lambda state: state.node.register(np.arange(12)).grant().ticket)
    view = torch.zeros(3, 4, dtype=torch.int64)[:, 1]
    region = node.register(view.untyped_storage())
    assert peer.read(region, ticket).wait() == region.size == 96
    assert view.tolist() == [1, 5, 9]
    del view
    gc.collect()
    assert region.load() == np.arange(12).tobytes()


def test_an_address(node, peer, other):
    ticket = other(lambda state: state.node.register(np.arange(4)).grant().ticket)
    array = np.zeros(6, np.int64)
    region = node.register(np.uint64(array.ctypes.data + 8), 32, owner=array)
    assert (peer.read(region, ticket).wait(), region.device) == (32, "cpu")
    assert array.tolist() == [0, 0, 1, 2, 3, 0]
    address, owner = array.ctypes.data, weakref.ref(array)
    with pytest.raises(trl.AccessError):
        peer.read(node.register(address, 32, read_only=True), ticket)
    with mmap.mmap(-1, 1 << 30) as mapping:
        unmapped = trl.as_tensor(mapping).address
    for arguments, keywords, error, words in [
        ((address,), {}, TypeError, "needs a size"),
        ((b"tensor", 2), {}, TypeError, "go with an address"),
        ((0, 8), {}, trl.InvalidError, "no memory"),
        ((address, -1), {}, trl.InvalidError, "negative"),
        ((address, 8), {"device": "cuda:0"}, trl.Error, "cuda:0"),
        ((unmapped, 1 << 30), {"pin": False}, trl.FaultError, "not all mapped"),
    ]:
        with pytest.raises(error, match=words):
            node.register(*arguments, **keywords)
    del array
    assert owner() is not None
    region.release()
    assert owner() is None

    tensor = node.alloc(32, device="emulated")
    for device in None, "emulated":
        region = node.register(tensor.address, 32, device=device, owner=tensor)
        peer.read(region, ticket).wait()
        assert (region.device, region.load()) == ("emulated", np.arange(4).tobytes())


def test_a_write_at_an_address_counts_for_the_tensor_that_owns_it(node, torch):
    tensor = torch.zeros(2)
    node.register(tensor.data_ptr(), 8, owner=tensor).store(bytes(8))
    assert tensor._version == 1


def test_dtypes_that_would_be_misread_are_refused(node, echo):
    for dtype in ">f4", "U3", [("Offset", "i4"), ("b", "f4")], np.longdouble:
        assert node.register(np.zeros(2, dtype)).size == 2 * np.dtype(dtype).itemsize
        with pytest.raises(trl.InvalidError, match="no dtype"):
            echo(np.zeros(2, dtype))
    for dtype in object, [("a", object)], "datetime64[s]":
        with pytest.raises(trl.InvalidError, match=r"objects|cannot be exported"):
            node.register(np.zeros(2, dtype))


def jax_on_the_host(count, dtype):
    jax = pytest.importorskip("jax")
    return jax.device_put(jax.numpy.arange(count).astype(dtype), jax.devices("cpu")[0])


def frozen():
    values = np.arange(4)
    values.flags.writeable = False
    return values


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytes(range(32)),
        frozen,
        lambda: OnlyDLPack(frozen()),
        lambda: jax_on_the_host(8, "float32"),
        lambda: jax_on_the_host(16, "bfloat16"),
    ],
)
def test_read_only_tensors_are_only_sources(node, peer, other, echo, make):
    tensor = make()
    ticket = other(lambda state: state.node.register(bytearray(32)).grant(write=True).ticket)
    region = node.register(tensor)
    assert bytes(echo(tensor)) == region.load() == bytes(trl.as_tensor(tensor))
    assert peer.write(region, ticket).wait() == 32
    assert memoryview(trl.as_tensor(tensor)).readonly
    for change in [
        lambda: peer.read(tensor, ticket),
        lambda: peer.read(region, ticket),
        lambda: peer.read_many([(region, ticket)]),
        lambda: region.grant(write=True),
        lambda: region.store(b"x"),
        lambda: peer.channel().recv(tensor),
        lambda: peer.recv("key", out=tensor),
    ]:
        with pytest.raises(trl.AccessError, match="read-only"):
            change()


def test_jax_and_ml_dtypes(echo):
    jnp = pytest.importorskip("jax.numpy")
    for dtype in "float32", "int8", "bfloat16", "float8_e4m3fn":
        sent = jax_on_the_host(12, dtype).reshape(3, 4)
        assert trl.as_tensor(sent).address == sent.unsafe_buffer_pointer()
        for source in sent, np.asarray(sent):
            got = jnp.from_dlpack(echo(source))
            assert got.dtype == dtype
            assert (got == sent).all()


def test_torch(echo, torch):
    for name in "float32", "int64", "bool", "complex64", "bfloat16", "float8_e4m3fn", "float8_e5m2":
        sent = torch.randn(70, 90).to(getattr(torch, name))[3:]
        assert trl.as_tensor(sent).address == sent.data_ptr()
        got = echo(sent)
        assert (got.dtype, got.shape) == (name, (67, 90))
        assert bytes(got) == sent.view(torch.uint8).numpy().tobytes()
        view = torch.from_dlpack(got)
        assert (view.dtype, view.shape, view.data_ptr()) == (sent.dtype, sent.shape, got.address)
    assert torch.from_dlpack(echo(torch.empty(0, 3))).shape == (0, 3)


def test_a_parameter_is_written_in_place_and_outlives_its_owner(node, peer, other, torch):
    ticket = other(lambda state: state.node.register(np.ones(1 << 20, "f4")).grant().ticket)
    weight = torch.nn.Parameter(torch.zeros(1 << 20))
    region = node.register(weight)
    peer.read(region, ticket).wait()
    assert weight.requires_grad
    assert weight.sum() == 1 << 20
    weight.data = torch.zeros(1)
    gc.collect()
    assert region.load() == np.ones(1 << 20, "f4").tobytes()


def test_torch_tensors_that_would_be_misread_are_refused(node, torch):
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *arguments, **keywords):
            raise NotImplementedError

    complex_ones = torch.ones(1, dtype=torch.complex64)
    freed, shrunk = torch.ones(2000)[1000:], torch.ones(2000)
    transposed = shrunk.view(2, -1).T
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(7999)
    for tensor, words in [
        (torch.ones(3, 4)[:, :2], "not contiguous"),
        (torch.ones(1).expand(5), "not contiguous"),
        (transposed, "freed"),
        (freed, "freed"),
        (shrunk, "freed"),
        (complex_ones.conj(), "resolve_conj"),
        (complex_ones.conj().imag, "resolve_neg"),
        (torch.eye(3).to_sparse(), "dense"),
        (torch.ones(3, device="meta"), "dense|no memory"),
        (torch.Tensor._make_wrapper_subclass(Wrapper, (3,)), "plain tensor"),
    ]:
        with pytest.raises(trl.InvalidError, match=words):
            node.register(tensor)


def test_pool_memory_outlives_its_tensor_and_node(node, echo):
    received = np.from_dlpack(echo(np.arange(100_000)))
    allocated = np.asarray(node.alloc((2, 3), np.float32))
    allocated[:] = 7
    echo(np.zeros(100_000))
    node.close()
    gc.collect()
    assert (received == np.arange(100_000)).all()
    assert allocated.tolist() == [[7] * 3] * 2


def test_bad_allocations(node):
    for arguments, error in [
        ((-1,), trl.InvalidError),
        (((2**40, 2**40),), trl.OutOfMemoryError),
        (((1,) * 33,), trl.LimitError),
        ((1, "float"), trl.InvalidError),
        ((1, "uint8", "tpu"), trl.InvalidError),
    ]:
        with pytest.raises(error):
            node.alloc(*arguments)


@pytest.mark.parametrize(
    "way", ["recv", "recv_many", "channel", "read", "read_many", "store", "grant"]
)
@pytest.mark.parametrize("registered", [False, True])
def test_autograd_sees_a_write(node, peer, other, way, registered):
    torch = pytest.importorskip("torch")

    @other
    def ticket(state):
        value = np.full(2, 5, "f4")
        if "recv" in way:
            state.node.send("key", value)
        elif way == "channel":
            state.node.accept(60).channel().send(value).wait()
        return state.node.register(value).grant().ticket

    weight, buffer = torch.ones(2, requires_grad=True), torch.ones(2)
    out = node.register(buffer) if registered else buffer
    loss = (weight * buffer).sum()
    peer.channel(1).send(out).wait()
    node.register(out).grant()
    loss.backward(retain_graph=True)  # reading it is no change
    {
        "recv": lambda: peer.recv("key", out=out).wait(),
        "recv_many": lambda: peer.recv_many(["key"], out=[out]).wait(),
        "channel": lambda: peer.channel().recv(out).wait(),
        "read": lambda: peer.read(out, ticket).wait(),
        "read_many": lambda: peer.read_many([(bytearray(8), ticket), (out, ticket)]).wait(),
        "store": lambda: node.register(out).store(bytes(8)),
        "grant": lambda: node.register(out).grant(write=True),
    }[way]()
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_writes_in_inference_mode(node):
    torch = pytest.importorskip("torch")
    plain = torch.zeros(2)
    with torch.inference_mode():
        inferred = torch.zeros(2)
        node.send("key", torch.ones(2)), node.send("key", torch.ones(2))
        node.recv("key", out=plain).wait()
    node.recv("key", out=inferred).wait()
    assert (plain._version, plain.tolist(), inferred.tolist()) == (1, [1, 1], [1, 1])
