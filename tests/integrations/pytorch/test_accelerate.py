"""Under `accelerate`, a call behaves as PyTorch's own does."""

import contextlib
import threading
from functools import partial

import pytest

import pyops
from tests.support.backends import peer

from .served import (
    SERVED,
    F,
    bilinear,
    deform_conv2d,
    image_and_grid,
    sample,
    trilinear,
    volume_and_grid,
)
from .support import Draw, Spy, differentiable, gradients, needs_cuda, on_each_device, ops, torch

assert_close, checkpoint = torch.testing.assert_close, peer("torch.utils.checkpoint")
on_each_call = pytest.mark.parametrize("call", SERVED.values(), ids=SERVED)
pytestmark = pytest.mark.filterwarnings("ignore:Using torch.cross without specifying the dim")


def accelerated(call, tensors, function=None):
    with ops.accelerate() as run:
        result = (function or call.function)(*tensors)
    assert (run.calls, run.skipped) == ({call.name: 1}, {})
    return result


@on_each_device
@on_each_call
@pytest.mark.parametrize("channels_last", [False, True])
def test_results_gradients_and_strides(call, device, channels_last):
    tensors = call.draw(Draw(device, channels_last=channels_last))
    actual, expected = accelerated(call, tensors), call.function(*tensors)
    assert_close(actual, expected, check_stride=True, atol=1e-10, rtol=0)
    for ours, theirs in zip(gradients(actual, tensors), gradients(expected, tensors), strict=True):
        assert_close(ours, theirs, atol=1e-10, rtol=0)
        assert ours.squeeze().stride() == theirs.squeeze().stride()


@on_each_device
@pytest.mark.parametrize("name", ["sample", "resize", "unpool", "cross", "deform"])
def test_backward_after_the_block_runs_on_pyops(name, device, monkeypatch):
    call = SERVED[name]
    tensors, spy = call.draw(Draw(device)), Spy(monkeypatch, f"{call.name}_backward")
    gradients(accelerated(call, tensors), tensors)
    assert len(spy.calls) == 1


@on_each_device
@on_each_call
@pytest.mark.parametrize("narrow", ["all", "first", "none"])
def test_autocast(call, device, narrow):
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
            if "not implemented for" in str(error) and narrow == "all":
                expected = exact.to(half)  # PyTorch lacks a kernel that pyops has
            else:
                with ops.accelerate(), pytest.raises(type(error)):
                    call.function(*tensors)
                return
        actual = accelerated(call, tensors)
    assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
    # PyTorch's own half kernels are too coarse to compare with.
    assert_close(actual.float(), exact, atol=1e-5 if actual.dtype != half else 0.03, rtol=0.01)
    assert [g.dtype for g in gradients(actual, tensors)] == [
        t.dtype for t in differentiable(tensors)
    ]


@on_each_device
@on_each_call
def test_inference_mode(call, device):
    with torch.inference_mode():
        tensors = [tensor.detach() for tensor in call.draw(Draw(device))]
        result = accelerated(call, tensors)
        assert result.is_inference()
        assert_close(result, call.function(*tensors))


@on_each_device
@on_each_call
def test_result_may_be_changed_in_place(call, device):
    def doubled(*tensors):
        return call.function(*tensors).mul_(2)

    tensors = call.draw(Draw(device))
    assert_close(
        gradients(accelerated(call, tensors, doubled), tensors),
        gradients(doubled(*tensors), tensors),
    )


def saved_by(function, tensors):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.detach()), lambda _: None
    ):
        function(*tensors)
    return saved


@on_each_device
@on_each_call
@pytest.mark.parametrize(
    "trainable", [slice(None), slice(0, 1), slice(1, 2)], ids=["all", "first", "second"]
)
def test_the_same_tensors_are_saved(call, device, trainable):
    """A checkpoint records under `accelerate` and recomputes outside it."""
    drawn = call.draw(Draw(device))
    tensors = [tensor.detach() for tensor in drawn]
    tensors[trainable] = drawn[trainable]
    assert_close(
        saved_by(lambda *t: accelerated(call, t), tensors), saved_by(call.function, tensors)
    )


@on_each_device
@pytest.mark.parametrize("name", ["sample_aligned", "resize", "unpool", "cross", "deform"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_checkpointing(name, device, reentrant, backward_inside):
    call = SERVED[name]
    tensors = call.draw(Draw(device))

    def segment(first, *others):
        return call.function(first.sin(), *others).sin()

    expected = torch.autograd.grad(segment(*tensors).sum(), differentiable(tensors))
    with ops.accelerate() as run:
        loss = checkpoint.checkpoint(segment, *tensors, use_reentrant=reentrant).sum()
        if backward_inside:
            loss.backward()
    if not backward_inside:
        loss.backward()
    assert run.calls == {call.name: 1}
    assert_close([tensor.grad for tensor in differentiable(tensors)], expected)


def test_selective_checkpointing_gets_pytorchs_operators():
    tensors = image_and_grid(Draw())
    saving = partial(
        checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.grid_sampler_2d.default]
    )
    with ops.accelerate() as run:
        result = checkpoint.checkpoint(
            lambda *t: sample(*t).sin(), *tensors, use_reentrant=False, context_fn=saving
        )
    assert run.skipped == {"grid_sample": 1}
    assert_close(gradients(result, tensors), gradients(sample(*tensors).sin(), tensors))


@needs_cuda
def test_deterministic_interpolate_on_cuda(deterministic):
    call = SERVED["resize"]
    tensors = call.draw(Draw("cuda"))
    expected = gradients(call.function(*tensors), tensors)
    assert_close(gradients(accelerated(call, tensors), tensors), expected)
    with ops.accelerate():
        result = checkpoint.checkpoint(
            lambda x: call.function(x.sin()), *tensors, use_reentrant=False
        )
    assert_close(gradients(result, tensors), gradients(call.function(tensors[0].sin()), tensors))


@on_each_device
@on_each_call
def test_create_graph_works_where_it_does_in_pytorch(call, device):
    tensors = call.draw(Draw(device))

    def penalty_gradients(result):
        firsts = gradients(result.sin(), tensors, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in firsts), differentiable(tensors))

    try:
        expected = penalty_gradients(call.function(*tensors))
    except RuntimeError:
        with pytest.raises(RuntimeError, match=r"derivative"):
            penalty_gradients(accelerated(call, tensors))
    else:
        assert_close(penalty_gradients(accelerated(call, tensors)), expected)


@pytest.mark.parametrize("name", ["sample", "resize", "unpool", "cross"])
def test_batched_gradients(name):
    call = SERVED[name]
    first, *others = call.draw(Draw())
    jacobian = partial(
        torch.autograd.functional.jacobian,
        lambda x: call.function(x, *others),
        first,
        vectorize=True,
    )
    assert_close(accelerated(call, (), jacobian), jacobian())


def forward_mode(function, x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x.cos())
        return torch.autograd.forward_ad.unpack_dual(function(dual)).tangent


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "transform",
    [
        forward_mode,
        lambda f, x: torch.func.grad(lambda x: f(x).sin().sum())(x),
        lambda f, x: torch.func.vmap(f)(x[None]),
        lambda f, x: torch.jit.trace(lambda x: f(x), x, check_trace=False)(x),
        lambda f, x: f(x.to("meta")).shape,
        lambda f, x: f(x.as_subclass(type("Tagged", (torch.Tensor,), {}))).tolist(),
    ],
    ids=["forward_mode", "grad", "vmap", "trace", "meta", "subclass"],
)
def test_transforms_and_other_tensors_go_to_pytorch(transform):
    function, x = SERVED["resize"].function, Draw().image(2, 3, 4, 5).detach()
    with ops.accelerate() as run:
        actual = transform(function, x)
    assert (run.calls, run.skipped) == ({}, {"upsample_bilinear": 1})
    assert_close(actual, transform(function, x))


X, GRID = (tensor.detach() for tensor in image_and_grid(Draw()))
INDICES = torch.zeros_like(X, dtype=torch.int64)
OFFSET, WEIGHT = X.new_zeros(2, 2, 4, 5), X.new_ones(1, 3, 1, 1)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("upsample_bilinear", lambda: bilinear(X, 2, antialias=True)),
        ("upsample_bilinear", lambda: bilinear((100 * X.abs()).byte(), 9)),
        ("upsample_bilinear", lambda: bilinear(X, scale_factor=(1.1, 2))),
        ("grid_sample", lambda: sample(X[:0], GRID[:0])),
        ("cross", lambda: torch.cross(X, X.sin(), 1, out=torch.empty_like(X))),
        ("cross", lambda: torch.cross((9 * X).short(), (9 * X.sin()).short(), 1)),
    ],
)
def test_what_pyops_lacks_goes_to_pytorch(name, function):
    with ops.accelerate() as run:
        actual = function()
    assert (run.calls, run.skipped) == ({}, {name: 1})
    assert torch.equal(actual, function())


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
        lambda: bilinear(X, True),
        lambda: bilinear(X, range(2, 4)),
        lambda: bilinear(X, scale_factor=X.new_ones(2).numpy()),
        lambda: bilinear(X, 3, recompute_scale_factor=True),
        lambda: trilinear(X, 3),
        lambda: F.max_unpool2d(X, INDICES - 1, 2),
        lambda: F.max_unpool2d(X, INDICES.int(), 2),
        lambda: F.max_unpool2d(X, INDICES, 2, output_size=(20, 20)),
        lambda: torch.linalg.cross(X, X),
        lambda: torch.linalg.cross(X[0], X[0, :, 0], dim=0),
        lambda: torch.linalg.cross(X, X.float(), dim=1),
        lambda: deform_conv2d(X, OFFSET[..., 1:], WEIGHT),
        lambda: deform_conv2d(X, OFFSET.float(), WEIGHT),
    ],
)
def test_invalid_calls_fail_with_pytorchs_error(function):
    with pytest.raises(Exception) as expected:
        function()
    with ops.accelerate() as run, pytest.raises(expected.type) as actual:
        function()
    assert str(actual.value) == str(expected.value)
    assert actual.value.__context__ is None
    assert (run.calls.total(), run.skipped.total()) == (0, 1)


def test_other_interpolations_are_not_counted():
    with ops.accelerate() as run:
        F.interpolate(X, 3), F.interpolate(X, 3, mode="bicubic")
        with pytest.raises(NotImplementedError):
            F.interpolate(X, 3, mode=["bilinear"])
    assert not run.calls and not run.skipped


def test_a_backend_that_cannot_run_is_an_error(monkeypatch):
    def missing(*args, **options):
        raise pyops.BackendError("no card")

    monkeypatch.setattr(pyops, "grid_sample", missing)
    with ops.accelerate(), pytest.raises(pyops.BackendError, match="no card"):
        sample(X, GRID)


@pytest.mark.parametrize("error", [None, KeyError])
def test_leaving_the_block_restores_everything(error, monkeypatch):
    spy = Spy(monkeypatch, "grid_sample")
    with contextlib.suppress(KeyError), ops.accelerate() as run:
        sample(X, GRID)
        if error:
            raise error
    sample(X, GRID)
    assert (len(spy.calls), run.calls) == (1, {"grid_sample": 1})
    assert not torch.overrides.has_torch_function((X,))


def test_blocks_nest_and_stay_on_their_thread():
    with ops.accelerate() as outer:
        with ops.accelerate() as inner:
            sample(X, GRID)
        sample(X, GRID)
        thread = threading.Thread(target=sample, args=(X, GRID))
        thread.start()
        thread.join()
    assert (inner.calls, outer.calls) == ({"grid_sample": 1}, {"grid_sample": 2})


def test_as_a_decorator_it_covers_each_call_and_nothing_else(monkeypatch):
    spy, decorated = Spy(monkeypatch, "grid_sample"), ops.accelerate()(sample)
    decorated(X, GRID), sample(X, GRID), decorated(X, GRID)
    assert len(spy.calls) == 2


class Everything(torch.nn.Module):
    def forward(self, x, grid):
        x = F.interpolate(
            F.grid_sample(x, grid, align_corners=True), scale_factor=2, mode="bilinear"
        )
        x = F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)
        x = deform_conv2d(x, x[:, :2], torch.ones(3, 3, 1, 1, dtype=x.dtype))
        return torch.linalg.cross(x, x.roll(1, 1).sin(), dim=1)


def test_compiled_model():
    model, tensors = Everything(), image_and_grid(Draw())
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with ops.accelerate():
        compiled(*tensors)
    with ops.accelerate() as run, torch.compiler.set_stance("fail_on_recompile"):
        results = compiled(*tensors), compiled(*tensors)
    names = ("grid_sample", "upsample_bilinear", "max_unpool2d", "deform_conv2d", "cross")
    assert run.calls == dict.fromkeys(names, 2)
    assert_close(gradients(results[1], tensors), gradients(model(*tensors), tensors))


def test_exported_model():
    model = Everything()
    exported = torch.export.export(model, (X, GRID)).module()
    with ops.accelerate() as run:
        actual = exported(X, GRID)
    assert run.calls.keys() >= {"grid_sample", "upsample_bilinear", "deform_conv2d", "cross"}
    assert_close(actual, model(X, GRID))
