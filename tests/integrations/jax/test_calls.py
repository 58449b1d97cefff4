"""How pyops.jax's calls reach the kernels, and what they refuse."""

import pickle

import numpy as np
import pytest

import pyops
from tests.integrations.cases import CASES, DrawArrays, on_each_function

from .support import assert_close, bind, jax, jnp, loss_of, ops

X = np.ones((1, 3, 4, 4), np.float32)


@on_each_function
def test_eager_calls_with_jaxs_default_types(case):
    arrays = case.draw(DrawArrays(dtype="float32"))
    call, values = case.on(ops, arrays)
    with jax.enable_x64(False):
        assert_close(call(*values), case.expected(arrays), 1e-5)


def test_numpy_arrays_come_as_they_are_loaded():
    scan = np.arange(12, dtype=np.int16).reshape(1, 1, 3, 4)
    for given in scan.astype(">i2"), np.asfortranarray(scan), np.ma.array(scan):
        assert_close(ops.warp(given, np.eye(2, 3, dtype=">f8")), scan)
    with pytest.raises(TypeError, match="warp: input has masked elements"):
        ops.warp(np.ma.masked_equal(scan, 5), np.eye(2, 3))


def test_indices_have_jaxs_integer_type(device):
    image = DrawArrays(dtype="float32").uniform(2, 4, 4)
    values, indices = pyops.max_pool2d(image, 2, return_indices=True)
    assert_close(ops.max_pool2d(image, 2, return_indices=True), (values, indices))
    with jax.enable_x64(False):
        pooled = ops.max_pool2d(image, 2, return_indices=True)
        assert_close(pooled, (values, indices.astype("int32")))
        grad = jax.grad(lambda x: ops.max_pool2d(x, 2).sum())(image)
        assert_close(grad, ops.max_unpool2d(np.ones_like(values), pooled[1], 2))
        with pytest.raises(ValueError, match="jax_enable_x64"):
            huge = jax.ShapeDtypeStruct((1, 2**16, 2**16), "float16")
            jax.eval_shape(lambda x: ops.max_pool2d(x, 2), huge)


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        *[(dtype, 1) for dtype in ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32")],
        ("int64", -(2**60) - 3),
        ("uint64", [2**64 - 1, 1]),
        ("float16", -0.0),
        ("float32", 0.0),
        ("bfloat16", -np.inf),
        ("float64", [np.nan, 0.1]),
        ("float64", [0.1, 0.1]),
    ],
)
def test_types_and_fills_keep_their_bits(dtype, fill, device):
    image = np.arange(4).reshape(1, 2, 1, 2).astype(dtype)
    arguments = image, np.array([[[[0.5, 0.0], [9.0, 0.0]]]]), "nearest", "constant"
    actual, expected = (module.grid_sample(*arguments, fill_value=fill) for module in (ops, pyops))
    assert (actual.dtype, actual.tobytes()) == (expected.dtype, expected.tobytes())


def test_labels_are_constants_to_a_derivative():
    def loss(grid):
        return (ops.grid_sample(X.astype("int32"), grid, "nearest") * grid.sum()).sum()

    assert_close(jax.grad(loss)(np.zeros((1, 1, 1, 2))), np.full((1, 1, 1, 2), 3.0))


def test_empty_arrays(device):
    grads = jax.grad(loss_of(ops.grid_sample), (0, 1))(X, np.ones((1, 0, 2, 2)))
    assert_close(grads, (0 * X, np.ones((1, 0, 2, 2))))


def test_an_empty_list_is_an_option():
    assert_close(ops.spline_filter(X, axes=()), X)


def test_workspace_comes_from_xla(device):
    """Scattered points in many channels make a GPU transpose the image, and sort the points."""
    draw = DrawArrays(dtype="float32")
    image, grid = draw.uniform(2, 32, 128, 128), draw.uniform(2, 128, 128, 2)
    step = jax.jit(jax.grad(lambda *arrays: ops.grid_sample(*arrays).sum(), (0, 1)))
    on_device = jax.device_put((image, grid), device)
    with jax.transfer_guard("disallow"):
        grads = [step(*on_device) for _ in range(3)][-1]
    assert_close(grads, tuple(pyops.grid_sample_backward(np.ones_like(image), image, grid)), 1e-3)


def test_the_backend_is_settled_when_a_call_is_traced():
    call, arrays = bind(CASES["sample"], dtype="float32")
    with jax.default_device(jax.devices("cpu")[0]), pyops.xpu.device() as card:
        with pyops.use_backend("xpu"):
            result, pull_back = jax.vjp(call, *arrays)
        launches = len(card.report().events)
        pull_back(result)
        assert 0 < launches < len(card.report().events)


def test_xlas_flag_selects_deterministic_kernels(monkeypatch):
    call, arrays = bind(CASES["sample"])
    for flag, expected in ("", 0), ("=false", 0), ("=true", 1):
        monkeypatch.setenv("XLA_FLAGS", flag and f"--xla_gpu_deterministic_ops{flag}")
        program = jax.jit(jax.grad(loss_of(call))).lower(*arrays).as_text()
        assert f"deterministic = {expected}" in program


def test_a_program_can_be_exported():
    call, arrays = bind(CASES["warp"])
    allowed = [jax.export.DisabledSafetyCheck.custom_call("pyops")]
    exported = jax.export.export(jax.jit(call), disabled_checks=allowed)(*arrays)
    assert_close(exported.call(*arrays), call(*arrays))


def test_functions_pickle():
    assert pickle.loads(pickle.dumps(ops.warp)) == ops.warp


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.grid_sample([1.0], x), TypeError, "input must be a JAX or NumPy array"),
        (lambda x: ops.deform_conv2d(x, None, x), TypeError, "offset must be .* got NoneType"),
        (lambda x: ops.grid_sample(x, x), ValueError, r"grid_sample: grid .*\(1, 3, 4, 4\)"),
        (lambda x: ops.grid_sample(x, x[..., :2], "area"), ValueError, "mode must be one of"),
        (lambda x: ops.grid_sample(x, x[..., :2], None), ValueError, "mode must be one of"),
        (lambda x: ops.warp(x, X[0, 0, :2, :3], fill_value=x.sum()), TypeError, "static_argnames"),
        (lambda x: ops.resize(x, (2, x.argmax())), TypeError, "size must be known"),
        (lambda x: ops.resize(x.astype("float8_e5m2"), 2), TypeError, "input has dtype float8"),
        (lambda x: ops.upsample_bilinear(x.astype(int), 2), TypeError, "input.*int64"),
        (lambda x: ops.upsample_trilinear(x, 2.5), ValueError, "trilinear: size must be an int"),
        (lambda x: ops.max_pool2d(x, 0), ValueError, "max_pool2d: kernel_size"),
        (lambda x: ops.cross(x, x), ValueError, "length 3"),
        (lambda x: ops.cross(x, x, 1, backend="tpu"), ValueError, "tpu"),
    ],
)
def test_bad_input_is_refused_while_tracing(call, error, message):
    for function, array in (call, X), (jax.vmap(call), np.stack([X, X])):
        with pytest.raises(error, match=message):
            jax.eval_shape(function, array)


def test_a_bad_index_fails_the_program(device):
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"max_unpool2d: .*-1"):
        ops.max_unpool2d(jnp.asarray(X), -X.astype(int), 2).block_until_ready()
