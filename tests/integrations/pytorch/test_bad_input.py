"""What pyops.torch's functions refuse."""

import pytest

from tests.integrations.cases import CASES

from .support import bind, needs_cuda, ops, torch

X = torch.ones(1, 3, 4, 4)


def test_an_option_is_checked_although_its_equal_is_known():
    ops.upsample_bilinear(X, (2, 3)), ops.upsample_bilinear(X, 2)
    for size in (2.0, 3), 2.0:
        with pytest.raises(TypeError, match="an integer for size"):
            ops.upsample_bilinear(X, size)
    size = torch.tensor(2)
    assert [ops.upsample_bilinear(X, size.add_(1)).shape[-1] for _ in range(2)] == [3, 4]


@pytest.mark.parametrize("name", ["sample", "deform", "unpool", "cross"])
def test_a_meta_tensor_beside_real_ones_is_refused(name):
    call, tensors = bind(CASES[name])
    for i in range(len(tensors)):
        with pytest.raises(ValueError, match=r"on meta.*on cpu|on cpu.*on meta"):
            call(*tensors[:i], tensors[i].to("meta"), *tensors[i + 1 :])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.grid_sample(X.numpy(), X), TypeError, "input must be a tensor, got ndarray"),
        (lambda: ops.grid_sample(X, X), ValueError, "grid_sample.*grid"),
        (lambda: ops.grid_sample(X[0, 0, 0], X[0, 0, 0]), ValueError, "grid_sample.*input"),
        (lambda: ops.grid_sample(X, X[..., :2], "area"), ValueError, "bilinear"),
        (lambda: ops.grid_sample(X, X[..., :2], 1), TypeError, "mode"),
        (lambda: ops.grid_sample(X, X[..., :2], fill_value="0"), TypeError, "fill_value"),
        (lambda: ops.deform_conv2d(X, None, X), TypeError, "offset must be a tensor"),
        (lambda: ops.deform_conv2d(X, X, X, stride=(1, 1, 1)), ValueError, "stride"),
        (lambda: ops.deform_conv2d(X, X, X, im2col_step=0.5), TypeError, "im2col_step"),
        (lambda: ops.deform_conv2d(X, X, X, padding="same"), TypeError, "padding, got 'same'"),
        (lambda: ops.DeformConv2d(3, 3, 3, padding="same"), TypeError, "padding, got 'same'"),
        (lambda: ops.max_pool2d(X, (2, 1.5)), TypeError, r"kernel_size, got \(2, 1.5\)"),
        (lambda: ops.upsample_bilinear(X.to_sparse(), 2), TypeError, "input must be a dense"),
        (
            lambda: ops.upsample_bilinear(X.to(torch.float8_e5m2), 2),
            TypeError,
            "input.*float8_e5m2",
        ),
        (lambda: ops.upsample_bilinear(X.int(), 2), TypeError, "upsample_bilinear: input.*int32"),
        (lambda: ops.upsample_bilinear(X, 2**22), MemoryError, "upsample_bilinear.*allocate"),
        (lambda: ops.upsample_bilinear(X), ValueError, "size"),
        (lambda: ops.upsample_bilinear(X, 2.5), TypeError, "an integer for size"),
        (lambda: ops.upsample_bilinear(X, 2**70), ValueError, "size"),
        (lambda: ops.upsample_trilinear(X, 2), ValueError, "upsample_trilinear"),
        (lambda: ops.max_pool2d(X, 0), ValueError, "kernel_size"),
        (lambda: ops.max_unpool2d(X, -X.long(), 2), IndexError, "-1"),
        (lambda: ops.resize(X[0], (2, 2)), ValueError, "resize: .*layout such as 'HWC'"),
        (lambda: ops.resize(X[0, 0], 2), ValueError, "resize: .*layout may be 'HW'"),
        (lambda: ops.resize(X[0], (2, 2), layout="hwc"), ValueError, "layout must be one of"),
        (lambda: ops.warp(X[0], torch.eye(3), (2, 2)), ValueError, "warp: .*layout may be 'HWC'"),
        (lambda: ops.resize(X.to("meta")), ValueError, "one of size and scale_factor"),
        (lambda: ops.grid_sample(X.to("meta"), X.to("meta")), ValueError, "grid must have shape"),
        (lambda: ops.resize(X, 2, antialias="no"), TypeError, "antialias must be True or False"),
        (lambda: ops.max_pool2d(X, 2, return_indices="no"), TypeError, "return_indices"),
        (lambda: ops.spline_filter(X, axes=2), TypeError, "axes must be a sequence"),
        (lambda: ops.cross(X, X), ValueError, "length 3"),
        (lambda: ops.cross(X, X, 1.0), TypeError, "axis"),
        (lambda: ops.cross(X, X[0, :, 0, 0], 1), ValueError, "different ranks"),
        (lambda: ops.cross(X, X, 1, backend="tpu"), ValueError, "tpu"),
        (lambda: ops.DeformConv2d(3, 4, 3, groups=2), ValueError, "multiples of groups"),
        (lambda: ops.DeformConv3d(2, 4, (3, 3)), ValueError, "kernel_size"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("shape", [(), (3,)])
def test_an_option_cannot_be_learnt(shape):
    fill, shift = torch.full(shape, 7.0, requires_grad=True), torch.eye(2, 3) - 9
    with pytest.raises(TypeError, match="warp: fill_value requires grad"):
        ops.warp(X, shift, fill_value=fill)
    with torch.no_grad():
        assert (ops.warp(X, shift, fill_value=fill) == 7).all()


@needs_cuda
def test_bad_input_on_cuda():
    with pytest.raises(ValueError, match="grid is on cpu, but input is on cuda:0"):
        ops.grid_sample(X.cuda(), X[..., :2])
    with pytest.raises(IndexError, match="-1"):
        ops.max_unpool2d(X.cuda(), -X.cuda().long(), 2)
    with pytest.raises(torch.OutOfMemoryError):
        ops.upsample_bilinear(X.cuda(), 2**20)
    assert ops.upsample_bilinear(X, 2, backend="cuda").sum() == 12
