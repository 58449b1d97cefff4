"""What only a GPU has: streams, graphs, device memory, and the arrays of GPU libraries."""

import gc

import numpy as np
import pytest

import pyops
from pyops._arrays.view import Tensor, View
from pyops._backends import Context, Device
from pyops._library import ffi, lib, new_sized
from tests.ops.cross.cases import Cross
from tests.ops.deform_conv.cases import DeformConv
from tests.ops.grid_sample.cases import GridSample
from tests.ops.max_pool.cases import MaxPool
from tests.ops.max_unpool.cases import MaxUnpool
from tests.ops.upsample.cases import Upsample
from tests.support.backends import Target, peer
from tests.support.checks import refused
from tests.support.from_c import call_from_c
from tests.support.memory import LAYOUTS, POISON, Guarded
from tests.support.processes import run_python, run_silently

pytestmark = [pytest.mark.backends("cuda"), pytest.mark.usefixtures("backend")]

CUDA = Target("cuda")
BUSY_CYCLES = 20_000_000  # about 10 ms: far longer than a call takes to queue
CASES = {
    "cross": Cross((70, 3), (3,)),
    "deform_conv": DeformConv(),
    "deform_conv-depthwise": DeformConv(channels=8, filters=8, groups=8),
    "grid_sample": GridSample(),
    "grid_sample-repacked": GridSample(channels=40, out=(9, 31)),
    "grid_sample-nearest": GridSample(mode="nearest", out=(33, 35)),
    "max_pool": MaxPool(),
    "max_unpool": MaxUnpool(),
    "upsample": Upsample(input_size=(3, 4, 6)),
}
each_operator = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
X, Y, Z = np.eye(3, dtype=np.float32)


@pytest.fixture
def torch():
    torch = peer("torch")
    yield torch
    torch.cuda.empty_cache()


@pytest.fixture
def cupy():
    return peer("cupy")


def without_waiting(call):
    return {"check_indices": False} if "check_indices" in call.function.__kwdefaults__ else {}


# ---- Streams and graphs ----


@each_operator
def test_torch_side_stream(torch, case):
    """The inputs arrive late on the stream, so work on any other stream would read zeros."""
    for call in case.calls():
        ready = {name: torch.tensor(array, device="cuda") for name, array in call.arrays.items()}
        late = {name: torch.zeros_like(tensor) for name, tensor in ready.items()}
        call.run(**late, **without_waiting(call))  # Loading a kernel may wait for the device.
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(BUSY_CYCLES)
            for name, tensor in late.items():
                tensor.copy_(ready[name])
            results = call.run(**late, **without_waiting(call))
            call.check_results({name: r.cpu().numpy() for name, r in results.items()}, CUDA)


@each_operator
def test_cupy_side_stream(cupy, case):
    spin = "for (long long start = clock64(); clock64() - start < cycles;) {}"
    sleep = cupy.RawKernel(f'extern "C" __global__ void nap(int cycles) {{ {spin} }}', "nap")
    for call in case.calls():
        ready = {name: cupy.asarray(array) for name, array in call.arrays.items()}
        late = {name: cupy.zeros_like(array) for name, array in ready.items()}
        call.run(**late, **without_waiting(call))
        cupy.cuda.Device().synchronize()
        with cupy.cuda.Stream(non_blocking=True):
            sleep((1,), (1,), (np.int32(BUSY_CYCLES),))
            for name, array in late.items():
                cupy.copyto(array, ready[name])
            results = call.run(**late, **without_waiting(call))
            call.check_results({name: result.get() for name, result in results.items()}, CUDA)


@each_operator
@pytest.mark.parametrize("deterministic", [False, True])
def test_graph_capture(torch, case, deterministic):
    """A capture fails on any wait or plain allocation, and a replay sees new inputs."""
    for call in case.calls():
        options = without_waiting(call) | (call.deterministic if deterministic else {})
        values = {name: torch.tensor(array, device="cuda") for name, array in call.arrays.items()}
        inputs = {name: torch.zeros_like(tensor) for name, tensor in values.items()}
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = call.run(**inputs, **options)
        graph.replay()
        for name, tensor in inputs.items():
            tensor.copy_(values[name])
        graph.replay()
        call.check_results({name: r.cpu().numpy() for name, r in results.items()}, CUDA)


def replay_from_c(torch, function, options, first, *others):
    """Capture a call as a C caller makes it, with no allocator. Add 1 to `first`, and run it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        context = Context(Device("cuda", 0), torch.cuda.current_stream().cuda_stream)
        call_from_c(context, function, options, first, *others)
    first.add_(1)
    graph.replay()


def test_graph_capture_with_the_librarys_own_pool(torch):
    """Upsampling's gradient needs workspace in float64."""
    upstream = torch.zeros(1, 2, 4, 6, 8, device="cuda", dtype=torch.float64)
    grad = upstream.new_empty(1, 2, 2, 3, 4)
    options = new_sized("pyops_upsample_options", 3)
    replay_from_c(torch, lib.pyops_upsample_backward, options, upstream, grad)
    assert grad.eq(8).all()


@pytest.mark.parametrize("side", [9, 65])
def test_graph_capture_with_allocations_between_kernels(torch, side):
    """On Hopper, kernels that would overlap have the pool's nodes between them."""
    like = {"device": "cuda", "dtype": torch.float16}
    image, grid = torch.ones(1, 40, side, side, **like), torch.zeros(1, 24, 24, 2, **like)
    upstream, grads = torch.zeros(1, 40, 24, 24, **like), (image + 1, grid + 1)
    options = new_sized("pyops_grid_sample_options")
    replay_from_c(torch, lib.pyops_grid_sample_backward, options, upstream, image, grid, *grads)
    assert grads[0][..., side // 2, side // 2].eq(24 * 24).all()
    assert grads[0].count_nonzero() == 40
    assert not grads[1].any()


def test_graph_capture_of_reproducible_nearest_sums(torch):
    upstream = torch.zeros(1, 2, 33, 33, device="cuda")
    grid = upstream.new_zeros(1, 33, 33, 2)
    image, grad = upstream + 1, upstream + 1
    options = new_sized("pyops_grid_sample_options")
    options.mode, options.deterministic = lib.PYOPS_MODE_NEAREST, True
    replay_from_c(torch, lib.pyops_grid_sample_backward, options, upstream, image, grid, grad, None)
    assert grad[..., 16, 16].eq(33 * 33).all()
    assert grad.count_nonzero() == 2


@pytest.mark.parametrize("channels", [64, 4096])
def test_graph_capture_of_a_sum_in_parts(torch, channels):
    """Few points share out their channels, and the parts of the gradient come from the pool."""
    like = {"device": "cuda", "dtype": torch.float64}
    ramp, grid = torch.arange(4, **like).repeat(1, channels, 4, 1), torch.zeros(1, 2, 3, 2, **like)
    upstream, grad = torch.zeros(1, channels, 2, 3, **like), grid + 1
    options = new_sized("pyops_grid_sample_options")
    replay_from_c(torch, lib.pyops_grid_sample_backward, options, upstream, ramp, grid, None, grad)
    assert grad.reshape(-1, 2).tolist() == [[2 * channels, 0]] * 6


def test_graph_capture_of_competing_indices(torch):
    """The bids come from the pool, between kernels that would overlap. The last duplicate wins."""
    values = torch.arange(64 * 64.0, device="cuda").repeat(1, 3, 1).reshape(1, 3, 64, 64)
    indices, output = values.long() % 100, values.new_ones(1, 3, 128, 128)
    options = new_sized("pyops_max_unpool_options", 2, [2, 2], [2, 2])
    options.skip_bad_indices = options.deterministic = True
    replay_from_c(torch, lib.pyops_max_unpool, options, values, indices, output)
    last = {number % 100: number + 1 for number in range(64 * 64)}
    assert output.reshape(3, -1).tolist() == [[last.get(i, 0) for i in range(128 * 128)]] * 3


def test_checking_indices_is_refused_in_a_graph(torch):
    values = torch.ones(1, 1, 1, 1, device="cuda")
    indices = torch.zeros_like(values, dtype=torch.int64)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        values.add_(1)
        with refused(ValueError, "max_unpool2d", "check_indices=False"):
            pyops.max_unpool2d(values, indices, 2)


# ---- Memory ----


def on_device(cupy, values, layout, shift):
    """Return a CuPy array in a layout, `shift` elements off alignment, and its poisoned bytes."""
    host = Guarded.copy_of(values, layout, at_end=False)
    start = 256 + shift * values.itemsize
    space = cupy.full(start + host.bytes.size, POISON, np.uint8)
    space[start:] = cupy.asarray(host.bytes)
    first = space.data + start + (host.array.ctypes.data - host.bytes.ctypes.data)
    return cupy.ndarray(values.shape, values.dtype, first, host.array.strides), space


@each_operator
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_device_arrays_in_any_layout_and_alignment(cupy, case, dtype):
    layouts = [layout for layout in LAYOUTS if layout not in ("misaligned", "byte_swapped")]
    for call in case.but(dtype=dtype).calls():
        like = call.run()
        for layout, shift in [(layout, 0) for layout in layouts] + [("contiguous", 1)]:
            inputs = {n: on_device(cupy, a, layout, shift)[0] for n, a in call.arrays.items()}
            outs = {n: on_device(cupy, np.zeros_like(a), layout, shift) for n, a in like.items()}
            poison = {name: space.get() == POISON for name, (_, space) in outs.items()}
            results = call.run(**inputs, out=call.as_out({n: a for n, (a, _) in outs.items()}))
            call.check_results({name: result.get() for name, result in results.items()}, CUDA)
            for name, (_, space) in outs.items():
                assert (space.get()[poison[name]] == POISON).all(), (call.name, layout, name)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64", "complex64"])
def test_copies_between_layouts(cupy, dtype):
    """Sizes that are whole packs, that are not, and that are far from square."""
    rng = np.random.default_rng(0)
    for shape in [(2, 16, 8, 24), (3, 72, 5, 16), (2, 3, 41, 67), (1, 130, 9, 11), (2, 2100, 1, 3)]:
        values = rng.integers(0, 256, shape).astype(dtype)
        for layout, other in [("contiguous", "channels_last"), ("channels_last", "cropped")]:
            arrays = [on_device(cupy, values, layout, 0), on_device(cupy, 0 * values, other, 0)]
            tensors = [
                Tensor(
                    View(
                        shape, tuple(s // a.itemsize for s in a.strides), dtype, Device("cuda", 0)
                    ),
                    ffi.cast("void *", a.data.ptr),
                )
                for a, _ in arrays
            ]
            Context(Device("cuda", 0)).call("C", lib.pyops_copy, *(t.struct for t in tensors))
            np.testing.assert_array_equal(arrays[1][0].get(), values)


@pytest.mark.parametrize("library", ["pyops", "torch", "cupy"])
def test_out_of_memory_then_recovery(library):
    def upload(array):
        if library == "torch":
            return peer("torch").tensor(array, device="cuda")
        return peer("cupy").asarray(array) if library == "cupy" else pyops.to_device(array, "cuda")

    image = upload(np.ones((1, 1, 2, 2), np.float32))
    with pytest.raises(MemoryError):
        pyops.upsample_bilinear(image, size=2**20)
    result = pyops.to_device(pyops.upsample_bilinear(image, size=3), "cpu").numpy()
    np.testing.assert_array_equal(result, np.ones((1, 1, 3, 3)))


def test_out_of_memory_for_workspace_then_recovery(torch):
    upstream = torch.ones(1, 1, 8, 4096, 4096, device="cuda", dtype=torch.float64)
    grad = upstream.new_empty(1, 1, 1, 2048, 2048)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
    try:
        with pytest.raises(MemoryError):
            pyops.upsample_trilinear_backward(upstream, grad.shape, align_corners=False, out=grad)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    pyops.upsample_trilinear_backward(upstream, grad.shape, align_corners=False, out=grad)
    assert grad.eq(32).all()


def test_release_memory_gives_the_pool_back(torch):
    """Other processes may take memory meanwhile, but not as much as this."""
    image = pyops.to_device(np.ones((1, 1, 2, 2), np.float32), "cuda")
    pyops.upsample_bilinear(image, size=2**15)
    before = torch.cuda.mem_get_info()[0]
    pyops.release_memory()
    assert torch.cuda.mem_get_info()[0] - before > 2**31
    np.testing.assert_array_equal(image.numpy(), np.ones((1, 1, 2, 2)))


def check_each_operator():
    for case in CASES.values():
        case.check(CUDA)
    pyops.release_memory()


def test_a_card_without_memory_pools():
    run_silently(check_each_operator, PYOPS_CUDA_POOL="off")


# ---- More points than the card has threads, and long sums ----

_WINDOWS = GridSample(batch=7001, channels=1, size=(6, 7), out=(9, 9), pattern="window")
_FRAME = GridSample(batch=1, size=(531, 517), out=(531, 517), pattern="smooth")
_SCAN = GridSample(batch=1, channels=1, size=(65, 66, 67), out=(65, 66, 67), pattern="smooth")


@pytest.mark.parametrize(
    "case",
    [
        _WINDOWS.but(needs=("grid",)),
        _WINDOWS.but(shared="input", needs=("grid",)),
        _WINDOWS.but(batch=1301, out=(15, 14), dtype="float16", shared="grid", needs=("grid",)),
        _FRAME.but(coords="displacement", needs=("grid",)),
        _FRAME.but(mode="nearest", layout="reversed"),
        _SCAN.but(coords="displacement", layout="cropped"),
    ],
)
def test_threads_that_take_several_points(case):
    case.check(CUDA)


def test_a_pixel_that_wins_40000_windows_keeps_five_digits():
    upstream = np.full((1, 1, 200, 200), np.float32(0.7))
    indices = np.full(upstream.shape, 199 * 399 + 199)
    grad = pyops.max_pool2d_backward(upstream, indices, (1, 1, 399, 399), 200, 1)
    np.testing.assert_allclose(grad[0, 0, 199, 199], 28_000, rtol=1e-5)


# ---- Other libraries' arrays ----


def test_jax_arrays_come_back_as_device_arrays(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = peer("jax")
    result = pyops.cross(jax.device_put(X), jax.device_put(Y))
    assert (type(result), result.backend) == (pyops.DeviceArray, "cuda")
    np.testing.assert_array_equal(result.numpy(), Z)
    np.testing.assert_array_equal(jax.numpy.from_dlpack(result), Z)


def test_libraries_mix_and_the_first_one_leads(torch, cupy):
    x, y = torch.tensor(X, device="cuda"), cupy.asarray(Y)
    assert pyops.cross(x, y).cpu().tolist() == Z.tolist()
    assert pyops.cross(y, x).get().tolist() == (-Z).tolist()
    assert pyops.cross(pyops.to_device(x, "cuda"), y).numpy().tolist() == Z.tolist()


def test_device_arrays_are_shared_and_outlive_their_name(torch, cupy):
    array = pyops.cross(pyops.to_device(X, "cuda"), pyops.to_device(Y, "cuda"))
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.from_dlpack(array)
        assert tensor.tolist() == Z.tolist()
    other = cupy.from_dlpack(array)
    assert other.data.ptr == tensor.data_ptr()
    tensor += 1
    assert array.numpy().tolist() == (Z + 1).tolist()
    del array
    gc.collect()
    pyops.to_device(X, "cuda")  # This would take over memory that was released too soon.
    assert other.get().tolist() == (Z + 1).tolist()


def test_arrays_on_different_devices_are_refused(torch):
    x = torch.tensor(X, device="cuda")
    for y in (Y, torch.tensor(Y), pyops.to_device(Y, "cpu")):
        with refused(ValueError, "cross", "y", "cpu", "cuda:0"):
            pyops.cross(x, y)
    with refused(ValueError, "cross", "cpu", "cuda"):
        pyops.cross(x, x, backend="cpu")


# ---- Variables ----


def test_hidden_cards_give_a_reason():
    code = "import pyops; print(pyops.backend_info('cuda').reason)"
    assert "no card" in run_python("-c", code, CUDA_VISIBLE_DEVICES="").stdout


# ---- More than 2^31 elements ----

SIDE = 2**15 + 2**14  # of a plane with 2.4e9 elements


@pytest.mark.huge
@pytest.mark.parametrize("shared", [None, "input", "grid"])
def test_huge_batch_of_grids(torch, shared):
    """Its points cannot be numbered in 32 bits. Whole numbers and halves make every sum exact."""

    def draw(*shape, high=2):
        return torch.randint(-1, high, shape, device="cuda", dtype=torch.float16)

    batch, side = 1101, 1000
    image = draw(1 if shared == "input" else batch, 1, side, side)
    grid = draw(1 if shared == "grid" else batch, side, side, 2, high=3).div_(2)
    upstream = draw(batch, 1, side, side)
    result = pyops.grid_sample(image, grid, coords="displacement")
    needs = [name for name in ("input", "grid") if name != shared]
    grads = pyops.grid_sample_backward(upstream, image, grid, coords="displacement", needs=needs)
    for n in 0, batch // 2 - 1, batch // 2, batch - 1:
        own = [t[n % len(t), None] for t in (upstream, image, grid)]
        assert result[n].equal(pyops.grid_sample(*own[1:], coords="displacement")[0])
        alone = pyops.grid_sample_backward(*own, coords="displacement")
        for name in needs:
            assert getattr(grads, name)[n].equal(getattr(alone, name)[0]), (n, name)


@pytest.mark.huge
def test_huge_upsample(torch):
    small = torch.randn(1, 1, SIDE // 2, SIDE // 2, device="cuda", dtype=torch.float16)
    options = {"scale_factor": 2, "align_corners": False}
    large = pyops.upsample_bilinear(small, **options)
    corner = pyops.upsample_bilinear(small[..., -8:, -8:].clone(), **options)
    assert large[..., -14:, -14:].equal(corner[..., 2:, 2:])
    grad = pyops.upsample_bilinear_backward(large, small.shape, **options)
    corner = pyops.upsample_bilinear_backward(
        large[..., -16:, -16:].clone(), (1, 1, 8, 8), **options
    )
    assert grad[..., -7:, -7:].equal(corner[..., 1:, 1:])


@pytest.mark.huge
@pytest.mark.parametrize("shape", [(1, 1, SIDE, SIDE), (3, SIDE, 128, 128)])
def test_huge_pool_and_unpool(torch, shape):
    large = torch.rand(shape, device="cuda", dtype=torch.float16)
    small, indices = pyops.max_pool2d(large, 4, return_indices=True)
    assert small[-1, -1, -1, -1] == large[-1, -1, -4:, -4:].max()
    assert pyops.max_unpool2d_backward(large, indices).equal(small)
    del large
    unpooled = pyops.max_unpool2d(small, indices, 4)
    assert pyops.max_pool2d(unpooled, 4).equal(small)
    assert pyops.max_pool2d_backward(small, indices, shape, 4).equal(unpooled)


@pytest.mark.huge
@pytest.mark.parametrize("axis", [0, 1])
def test_huge_cross(torch, axis):
    shape = (3, SIDE**2 // 3) if axis == 0 else (SIDE**2 // 3, 3)
    x, y = torch.randn(2, *shape, device="cuda", dtype=torch.float16)
    ends = [t.narrow(1 - axis, -64, 64) for t in (x, y, pyops.cross(x, y, axis))]
    assert ends[2].equal(pyops.cross(ends[0].clone(), ends[1].clone(), axis))
