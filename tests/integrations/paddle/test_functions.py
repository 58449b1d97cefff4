"""The differentiable functions of pyops.paddle."""

import importlib

import numpy as np
import pytest

import pyops
from tests.integrations.cases import (
    CASES,
    DrawArrays,
    assert_gradients,
    on_each_case,
    on_each_function,
)
from tests.support.accuracy import epsilon

from .support import as_tensors, differentiate, ops, paddle

X = paddle.ones([1, 3, 4, 4])
IN_BACKWARD = OSError  # what Paddle makes of any exception there


def bind(case, dtype="float64"):
    return case.on(ops, as_tensors(case.draw(DrawArrays(dtype=dtype))))


@on_each_case
def test_values_and_gradients(case):
    arrays = case.draw(DrawArrays())
    result, grads = differentiate(case.on(ops, arrays)[0], arrays)
    np.testing.assert_array_equal(result, case.expected(arrays), strict=True)
    assert_gradients(case, arrays, grads)


@on_each_function
def test_strided_tensors_with_one_gradient(case):
    call, (first, *others) = bind(case)
    (expected,) = paddle.grad(call(first, *others).sin().sum(), first)

    def strided(tensor):
        axes = list(range(tensor.ndim))[::-1]
        return tensor.transpose(axes).contiguous().transpose(axes)

    given = [strided(first), *[strided(other.detach()) for other in others]]
    call(*given).sin().sum().backward()
    assert not given[0].is_contiguous()
    np.testing.assert_array_equal(first.grad.numpy(), expected.numpy())
    assert all(other.grad is None for other in others)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_narrow_types(dtype):
    image = paddle.to_tensor([[[[0.0, 3.0]]]]).astype(dtype)
    image.stop_gradient = False
    result = ops.upsample_bilinear(image, (1, 4))
    (grad,) = paddle.grad(result, image, result.detach())
    assert result.dtype == grad.dtype == image.dtype
    assert result.astype("float32").flatten().tolist() == [0, 1, 2, 3]
    expected = pytest.approx([4 / 3, 14 / 3], rel=max(epsilon(dtype), 1e-6))
    assert grad.astype("float32").flatten().tolist() == expected


def test_pooling_and_unpooling():
    image = paddle.to_tensor([[[1.0, 2.0], [5.0, 3.0]]], stop_gradient=False)
    values, indices = ops.max_pool2d(image, 2, return_indices=True)
    assert (indices.item(), indices.stop_gradient) == (2, True)
    (ops.max_unpool2d(values, indices, 2) * 7).sum().backward()
    assert image.grad.flatten().tolist() == [0, 0, 7, 0]


def test_labels_and_empty_tensors():
    grid = paddle.zeros([1, 1, 1, 2])
    grid.stop_gradient = False
    assert ops.grid_sample(X.astype("int64"), grid, "nearest").stop_gradient
    assert ops.grid_sample(X, paddle.zeros([1, 0, 2, 2])).shape == [1, 3, 0, 2]


def test_nothing_is_recorded_without_gradients():
    call, tensors = bind(CASES["sample"])
    with paddle.no_grad():
        assert call(*tensors).stop_gradient


@pytest.mark.parametrize("name", ["sample", "resize"])
def test_a_second_derivative_raises(name):
    call, tensors = bind(CASES[name])
    (grad,) = paddle.grad(call(*tensors).square().sum(), tensors[0], create_graph=True)
    with pytest.raises(IN_BACKWARD, match="no second derivatives"):
        (grad.square().sum() + tensors[0].sum()).backward()


@on_each_function
def test_a_second_backward_raises(case):
    call, tensors = bind(case)
    loss = call(*tensors).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(IN_BACKWARD, match="through this call twice"):
        loss.backward()


def test_a_saved_tensor_must_not_change():
    call, (image, grid) = bind(CASES["sample"])
    image = image * 1
    result = call(image, grid)
    image.scale_(2)
    with pytest.raises(IN_BACKWARD, match="input was changed in place"):
        result.sum().backward()


def test_backward_runs_on_the_backend_of_its_forward():
    call, tensors = bind(CASES["sample"], "float32")
    with pyops.xpu.device() as card:
        with pyops.use_backend("xpu"):
            result = call(*tensors)
        launches = len(card.report().events)
        result.sum().backward()
        assert 0 < launches < len(card.report().events)


def test_plain_functions_take_tensors_by_dlpack():
    assert pyops.upsample_bilinear(X, 2).tolist() == np.ones((1, 3, 2, 2)).tolist()


def in_a_static_graph():
    paddle.enable_static()
    try:
        ops.resize(paddle.static.data("image", X.shape), 2)
    finally:
        paddle.disable_static()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.grid_sample(X.numpy(), X), TypeError, "input must be a tensor, got ndarray"),
        (lambda: ops.deform_conv2d(X, None, X), TypeError, "offset must be a tensor"),
        (lambda: ops.resize(X.to_sparse_coo(4), 2), TypeError, "input must be a dense tensor"),
        (lambda: ops.resize(paddle.Tensor(), 2), ValueError, "resize: input"),
        (lambda: ops.grid_sample(X, X), ValueError, "grid_sample: grid"),
        (lambda: ops.grid_sample(X, X[..., :2], "area"), ValueError, "mode must be one of"),
        (lambda: ops.upsample_bilinear(X.astype("int32"), 2), TypeError, "input.*int32"),
        (lambda: ops.upsample_trilinear(X, 2.5), ValueError, "trilinear: size must be an int"),
        (lambda: ops.upsample_bilinear(X, 2**22), MemoryError, "alloc"),
        (lambda: ops.max_unpool2d(X, -X.astype("int32"), 2), IndexError, "-1"),
        (lambda: ops.cross(X, X.astype("float64"), 1), TypeError, "one dtype"),
        (lambda: ops.cross(X, X, 1, backend="tpu"), ValueError, "tpu"),
        (in_a_static_graph, NotImplementedError, "eager mode"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_option_cannot_be_learnt():
    with pytest.raises(TypeError, match="warp: fill_value wants a gradient"):
        ops.warp(X, paddle.eye(3), fill_value=paddle.to_tensor(7.0, stop_gradient=False))


def test_a_graph_can_be_kept_and_its_result_changed_in_place():
    call, tensors = bind(CASES["deform"])
    result = call(*tensors).scale_(2)
    expected = paddle.grad(2 * call(*tensors), tensors)
    for tensor, grad in zip(tensors, expected, strict=True):
        assert paddle.grad(result, tensor, retain_graph=True)[0].tolist() == grad.tolist()


def test_recompute():
    call, tensors = bind(CASES["sample"], "float32")
    expected = paddle.grad(call(*tensors), tensors)
    importlib.import_module("paddle.distributed.fleet.utils").recompute(call, *tensors).backward()
    assert [tensor.grad.tolist() for tensor in tensors] == [grad.tolist() for grad in expected]
