"""Under `enable` and under `accelerate`, a call behaves as PyTorch's own does."""

import numpy as np
import pytest

from tests.support.backends import peer

from .served import (
    KINDS,
    SERVED,
    F,
    bilinear,
    deform_conv2d,
    everything,
    image_and_grid,
    sample,
    trilinear,
    volume_and_grid,
)
from .support import (
    Draw,
    assert_close,
    differentiable,
    gradients,
    needs_cuda,
    on_each_device,
    on_each_takeover,
    ops,
    torch,
)

checkpoint = peer("torch.utils.checkpoint").checkpoint
on_each_call = pytest.mark.parametrize("call", SERVED.values(), ids=SERVED)
pytestmark = [
    on_each_takeover,
    pytest.mark.filterwarnings("ignore:Using torch.cross without specifying the dim"),
]


def with_gradients(takeover, call, tensors, function=None):
    """Return a served call's result, and its gradients."""
    with takeover() as run:
        result = (function or call.function)(*tensors)
        assert (run.calls, run.skipped) == ({call.name: 1}, {})
        return result, gradients(result, tensors)


@on_each_device
@on_each_call
@pytest.mark.parametrize("channels_last", [False, True])
def test_results_gradients_and_strides(takeover, call, device, channels_last):
    tensors = call.draw(Draw(device, channels_last=channels_last))
    (actual, grads), expected = with_gradients(takeover, call, tensors), call.function(*tensors)
    assert_close(actual, expected, check_stride=True, atol=1e-10, rtol=0)
    for ours, theirs in zip(grads, gradients(expected, tensors), strict=True):
        assert_close(ours, theirs, atol=1e-10, rtol=0)
        if not (call.contiguous_gradient and channels_last and takeover is ops.accelerate):
            assert ours.squeeze().stride() == theirs.squeeze().stride()


@on_each_device
@pytest.mark.parametrize("name", ["sample", "sample_aligned", "cross", "deform_masked"])
def test_each_gradient_alone(takeover, name, device):
    call = SERVED[name]
    drawn = call.draw(Draw(device))
    for wanted, expected in zip(drawn, gradients(call.function(*drawn), drawn), strict=True):
        tensors = [tensor if tensor is wanted else tensor.detach() for tensor in drawn]
        assert_close(with_gradients(takeover, call, tensors)[1], (expected,))


@on_each_device
@on_each_call
@pytest.mark.parametrize("narrow", ["all", "first", "none"])
def test_autocast(takeover, call, device, narrow):
    half = torch.bfloat16 if device == "cpu" else torch.float16
    count = {"all": None, "first": 1, "none": 0}[narrow]
    tensors = [
        t.half().float().to(half).float() if t.requires_grad else t for t in call.draw(Draw(device))
    ]
    exact = call.function(*tensors)
    tensors[:count] = [t.to(half) if t.requires_grad else t for t in tensors[:count]]
    with torch.autocast(device, half):
        try:
            expected = call.function(*tensors)
        except RuntimeError as error:
            if "not implemented for" in str(error) and (narrow == "all" or len(tensors) == 1):
                expected = exact.to(half)  # PyTorch lacks a kernel that pyops has
            else:
                with takeover(), pytest.raises(type(error)):
                    call.function(*tensors)
                return
        actual, grads = with_gradients(takeover, call, tensors)
    assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
    # PyTorch's own half kernels are too coarse to compare with.
    assert_close(actual.float(), exact, atol=1e-5 if actual.dtype != half else 0.03, rtol=0.01)
    assert [grad.dtype for grad in grads] == [t.dtype for t in differentiable(tensors)]


@on_each_device
@on_each_call
def test_inference_mode(takeover, call, device):
    with torch.inference_mode():
        tensors = [tensor.detach() for tensor in call.draw(Draw(device))]
        with takeover() as run:
            result = call.function(*tensors)
        assert (run.calls, run.skipped) == ({call.name: 1}, {})
        assert result.is_inference()
        assert_close(result, call.function(*tensors))


@on_each_device
@on_each_call
def test_result_may_be_changed_in_place(takeover, call, device):
    def doubled(*tensors):
        return call.function(*tensors).mul_(2)

    tensors = call.draw(Draw(device))
    _, grads = with_gradients(takeover, call, tensors, doubled)
    assert_close(grads, gradients(doubled(*tensors), tensors))


def has_second_derivatives(function, tensors):
    doubles = [tensor.detach().double().requires_grad_() for tensor in tensors]
    return torch.autograd.gradgradcheck(function, doubles, fast_mode=True, nondet_tol=1e-10)


@on_each_device
@on_each_call
def test_create_graph_works_where_it_does_in_pytorch(takeover, call, device):
    tensors = call.draw(Draw(device))

    def penalty_gradients():
        firsts = gradients(call.function(*tensors).sin(), tensors, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in firsts), differentiable(tensors))

    try:
        expected = penalty_gradients()
    except RuntimeError:
        with takeover():
            if takeover is ops.accelerate and call.name == "grid_sample":
                assert has_second_derivatives(call.function, tensors)  # pyops' own
            else:
                with pytest.raises(RuntimeError, match=r"derivative|double backward"):
                    penalty_gradients()
    else:
        with takeover() as run:
            assert_close(penalty_gradients(), expected)
        assert run.calls and not run.skipped


@pytest.mark.parametrize(
    ("name", "order"),
    [
        *((name, 1) for name in ["sample", "resize", "unpool", "cross"]),
        *((name, 2) for name in ["resize", "unpool", "unpool_row", "unpool_volume", "cross"]),
    ],
)
def test_batched_derivatives(takeover, name, order):
    call, functional = SERVED[name], torch.autograd.functional
    first, *others = call.draw(Draw())

    def derivative():
        if order == 1:
            return functional.jacobian(lambda x: call.function(x, *others), first, vectorize=True)
        return functional.hessian(
            lambda x: call.function(x, *others).sin().sum(), first, vectorize=True
        )

    expected = derivative()
    with takeover() as run:
        assert_close(derivative(), expected)
    assert run.calls and not run.skipped


def test_lazy_conjugates_and_negations(takeover):
    x, y = torch.randn(2, 4, 3, dtype=torch.complex128, generator=torch.Generator().manual_seed(0))

    def products():
        return torch.linalg.cross(x.conj(), y), torch.linalg.cross(x.conj().imag, y.real)

    expected = products()
    with takeover() as run:
        assert_close(products(), expected)
    assert run.calls == {"cross": 2}


@needs_cuda
@pytest.mark.parametrize("name", ["sample", "sample_aligned", "resize", "resize_volume", "deform"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_deterministic_gradients_on_cuda(takeover, name, channels_last, request):
    call = SERVED[name]
    tensors = call.draw(Draw("cuda", torch.float32, channels_last))
    expected = gradients(call.function(*tensors), tensors)
    request.getfixturevalue("deterministic")
    result, grads = with_gradients(takeover, call, tensors)
    assert_close(result, call.function(*tensors), check_stride=True)
    assert_close(grads, expected, atol=1e-4, rtol=1e-4)


@needs_cuda
@pytest.mark.parametrize("align_corners", [False, True])
def test_scattered_sums_repeat_only_if_deterministic(takeover, align_corners, request):
    draw = Draw("cuda", torch.float32)
    # A pixel gets about 16 terms. Far more would be summed in float64, which hides their order.
    tensors = draw.image(1, 3, 256, 256), draw.uniform(1, 512, 512, 2)

    def repeats():
        with takeover():
            result = sample(*tensors, align_corners=align_corners)
            grads = [gradients(result, tensors, retain_graph=True)[0] for _ in range(8)]
        return all(torch.equal(grad, grads[0]) for grad in grads)

    assert not repeats()
    request.getfixturevalue("deterministic")
    assert repeats()


@needs_cuda
def test_cuda_graph_on_a_side_stream(takeover):
    tensors, stream = image_and_grid(Draw("cuda")), torch.cuda.Stream()

    def step():
        result = everything(*tensors)
        return result.detach(), *gradients(result, tensors)

    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), takeover():
        step()
    with takeover() as run, torch.cuda.graph(graph, stream=stream):
        results = step()
    assert run.calls.keys() >= set(KINDS) - {"max_unpool2d"}
    tensors[0].data.mul_(0.5)
    graph.replay()
    assert_close(results, step())


X, GRID = (tensor.detach() for tensor in image_and_grid(Draw()))
INDICES = torch.zeros_like(X, dtype=torch.int64)
OFFSET, WEIGHT = X.new_zeros(2, 2, 4, 5), X.new_ones(1, 3, 1, 1)
BYTES = (100 * X.abs()).byte()


@pytest.mark.parametrize(
    ("name", "reason", "function"),
    [
        ("upsample_bilinear", "dtype", lambda: bilinear(BYTES, 9)),
        (
            "upsample_bilinear",
            "dtype",
            lambda: bilinear(BYTES.to(memory_format=torch.channels_last), 9),
        ),
        ("upsample_bilinear", "scale_factor", lambda: bilinear(X, scale_factor=(1.1, 2))),
        ("resize", "dtype", lambda: bilinear(BYTES, 3, antialias=True)),
        ("resize", "scale_factor", lambda: F.interpolate(X, scale_factor=2.1)),
        ("grid_sample", "empty tensor", lambda: sample(X[:0], GRID[:0])),
        ("cross", "dtype", lambda: torch.cross((9 * X).short(), (9 * X.sin()).short(), 1)),
        ("deform_conv2d", "empty tensor", lambda: deform_conv2d(X[:0], OFFSET[:0], WEIGHT)),
    ],
)
def test_what_pyops_lacks_goes_to_pytorch(takeover, name, reason, function):
    with takeover() as run:
        actual = function()
    assert (run.calls, run.skipped, run.reasons) == ({}, {name: 1}, {(name, reason): 1})
    assert_close(actual, function(), atol=0, rtol=0, check_stride=True)


def test_gradients_of_what_pyops_lacks(takeover):
    x, grid = tensors = image_and_grid(Draw())

    def grads():
        resized, nothing = bilinear(x, scale_factor=(1.1, 2)), sample(x.detach()[:0], grid[:0])
        return torch.autograd.grad(resized.sin().sum() + nothing.sum(), tensors)

    expected = grads()
    with takeover() as run:
        assert_close(grads(), expected, atol=0, rtol=0)
    assert run.skipped == {"upsample_bilinear": 1, "grid_sample": 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda: sample(X, GRID[..., :1]),
        lambda: sample(X[:1], GRID),
        lambda: sample(X, GRID.float()),
        lambda: sample(X.long(), GRID, mode="nearest"),
        lambda: sample(X, GRID, mode="linear"),
        lambda: sample(X, GRID, padding_mode="wrap"),
        lambda: sample(X, GRID.numpy()),
        lambda: sample(*volume_and_grid(Draw()), mode="bicubic"),
        lambda: torch.grid_sampler_3d(X, GRID, 0, 0, False),
        lambda: bilinear(X),
        lambda: bilinear(X, 3, 2.0),
        lambda: bilinear(X, 2.5),
        lambda: bilinear(X, (0, 2)),
        lambda: bilinear(X, 2**70),
        lambda: bilinear(X.long(), 3),
        lambda: bilinear(X, True),
        lambda: bilinear(X, range(2, 4)),
        lambda: bilinear(X, scale_factor=X.new_ones(2).numpy()),
        lambda: bilinear(X, 3, recompute_scale_factor=True),
        lambda: trilinear(X, 3),
        lambda: F.interpolate(X, 3, antialias=True),
        lambda: F.interpolate(X, 3, align_corners=False),
        lambda: F.interpolate(X.long(), 3),
        lambda: F.interpolate(X[0], 3, mode="bicubic"),
        lambda: F.interpolate(X, 3, 2.0, mode="area"),
        lambda: F.interpolate(X, (2, 3, 4), mode="area"),
        lambda: F.max_unpool2d(X, INDICES - 1, 2),
        lambda: F.max_unpool2d(X, INDICES.int(), 2),
        lambda: F.max_unpool2d(X, INDICES, 2, output_size=(20, 20)),
        lambda: F.max_unpool2d(X, INDICES[..., 1:], 2),
        lambda: F.max_unpool3d(X, INDICES, 2, stride=(1, 1)),
        lambda: torch.linalg.cross(X, X),
        lambda: torch.linalg.cross(X, X, dim=7),
        lambda: torch.linalg.cross(X > 0, X > 0, dim=1),
        lambda: torch.linalg.cross(X[0], X[0, :, 0], dim=0),
        lambda: torch.linalg.cross(X, X.float(), dim=1),
        lambda: deform_conv2d(X, OFFSET[..., 1:], WEIGHT),
        lambda: deform_conv2d(X, OFFSET.float(), WEIGHT),
    ],
)
def test_invalid_calls_fail_with_pytorchs_error(takeover, function, capfd):
    with pytest.raises(Exception) as expected:
        function()
    with takeover() as run, pytest.raises(Exception) as actual:
        function()
    assert (actual.type, str(actual.value)) == (expected.type, str(expected.value))
    assert actual.value.__context__ is None
    assert not run.calls
    if takeover is ops.accelerate:  # Under `enable`, many fail before they reach a kernel.
        assert run.skipped.total() == 1
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("mode", [["bilinear"], "cubic", "antialiased"])
def test_unknown_interpolations_are_not_counted(takeover, mode):
    with takeover() as run, pytest.raises(NotImplementedError):
        F.interpolate(X, 3, mode=mode)
    assert not run.calls and not run.skipped


@on_each_device
def test_nearest_takes_bytes(takeover, device):
    with takeover() as run:
        actual = F.interpolate(BYTES.to(device), (9, 3))
    assert run.calls == {"resize": 1}
    assert_close(actual.cpu(), F.interpolate(BYTES, (9, 3)), check_stride=True)


def test_a_checkpoint_may_repeat_area_on_pytorch(takeover):
    (x,) = tensors = SERVED["area"].draw(Draw())
    with takeover():
        result = checkpoint(
            lambda x: SERVED["area"].function(x.sin()).sin(), x, use_reentrant=False
        )
    expected = SERVED["area"].function(x.sin()).sin()
    assert_close(gradients(result, tensors), gradients(expected, tensors))


@pytest.mark.parametrize("factor", [np.float32(0.7), torch.tensor(0.7), [np.float32(0.7), 0.7]])
@pytest.mark.parametrize("options", [{"mode": "area"}, {"recompute_scale_factor": True}])
def test_a_recomputed_size_follows_the_type_of_its_factor(takeover, options, factor):
    image = Draw().image(1, 2, 10, 20)
    expected = F.interpolate(image, scale_factor=factor, **options)
    with takeover() as run:
        assert_close(F.interpolate(image, scale_factor=factor, **options), expected)
    assert run.calls == {"resize": 1} and expected.shape[2:] == (7, 14)
