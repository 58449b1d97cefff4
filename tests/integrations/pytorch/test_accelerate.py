"""What holds for `accelerate` alone: its scope, its skips, and `torch.compile`."""

import contextlib
import copy
import pickle
import threading
from functools import partial

import numpy as np
import pytest

import pyops
from tests.support.backends import peer

from .served import IMAGE, KINDS, SERVED, Call, F, bilinear, everything, image_and_grid, sample
from .support import (
    Draw,
    Spy,
    assert_close,
    differentiable,
    gradients,
    needs_cuda,
    on_each_device,
    ops,
    pass_of,
    torch,
)

checkpoint = peer("torch.utils.checkpoint")
pytestmark = pytest.mark.filterwarnings("ignore:Using torch.cross without specifying the dim")


def accelerated(call, tensors):
    with ops.accelerate() as run:
        result = call.function(*tensors)
    assert (run.calls, run.skipped) == ({call.name: 1}, {})
    return result


@on_each_device
@pytest.mark.parametrize("name", ["sample", "resize", "unpool", "cross", "deform"])
def test_backward_after_the_block_runs_on_pyops(name, device, monkeypatch):
    call = SERVED[name]
    tensors, spy = call.draw(Draw(device)), Spy(monkeypatch, f"{pass_of(call.name)}_backward")
    gradients(accelerated(call, tensors), tensors)
    assert len(spy.calls) == 1


def saved_by(function, tensors):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.detach()), lambda _: None
    ):
        function(*tensors)
    return saved


@on_each_device
@pytest.mark.parametrize("name", [name for name in SERVED if not name.startswith("area")])
@pytest.mark.parametrize(
    "trainable", [slice(None), slice(0, 1), slice(1, 2)], ids=["all", "first", "second"]
)
def test_the_same_tensors_are_saved(name, device, trainable):
    """A checkpoint records under `accelerate` and recomputes outside it. `area` is left to it."""
    call = SERVED[name]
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


class Tagged(torch.Tensor):
    pass


def forward_mode(function, x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x.cos())
        return torch.autograd.forward_ad.unpack_dual(function(dual)).tangent


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("reason", "transform"),
    [
        ("transform", forward_mode),
        ("transform", lambda f, x: torch.func.grad(lambda x: f(x).sin().sum())(x)),
        ("transform", lambda f, x: torch.func.vmap(f)(x[None])),
        ("transform", lambda f, x: torch.jit.trace(lambda x: f(x), x, check_trace=False)(x)),
        ("backend cannot run", lambda f, x: f(x.to("meta")).shape),
        ("tensor subclass", lambda f, x: f(x.as_subclass(Tagged)).tolist()),
    ],
    ids=["forward_mode", "grad", "vmap", "trace", "meta", "subclass"],
)
def test_transforms_and_other_tensors_go_to_pytorch(reason, transform):
    function, x = SERVED["resize"].function, Draw().image(2, 3, 4, 5).detach()
    with ops.accelerate() as run:
        actual = transform(function, x)
    assert (run.calls, run.skipped) == ({}, {"upsample_bilinear": 1})
    assert run.reasons == {("upsample_bilinear", reason): 1}
    assert_close(actual, transform(function, x))


X, GRID = (tensor.detach() for tensor in image_and_grid(Draw()))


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
        thread = threading.Thread(target=bilinear, args=(X, 3))
        thread.start()
        thread.join()
    assert (inner.calls, outer.calls) == ({"grid_sample": 1}, {"grid_sample": 2})


def test_as_a_decorator_it_covers_each_call_and_nothing_else(monkeypatch):
    spy, decorated = Spy(monkeypatch, "grid_sample"), ops.accelerate()(sample)
    decorated(X, GRID), sample(X, GRID), decorated(X, GRID)
    assert len(spy.calls) == 2


def test_a_decorated_method_is_copied_and_pickled_with_its_layer(monkeypatch):
    layer = torch.nn.Sequential(torch.nn.Conv2d(3, 1, 1), torch.nn.Upsample(6, mode="bilinear"))
    layer.double().forward = ops.accelerate()(layer.forward)
    spy, original = Spy(monkeypatch, "upsample"), layer(X)
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        twin[0].bias.data += 1
        assert_close(twin(X), original + 1)
    assert len(spy.calls) == 3


def test_it_decorates_a_method_in_its_class(monkeypatch):
    class Sampler:
        grid = GRID

        @ops.accelerate()
        def warp(self, x):
            return sample(x, self.grid)

    spy = Spy(monkeypatch, "grid_sample")
    assert_close(Sampler().warp(X), sample(X, GRID))
    assert len(spy.calls) == 1


@pytest.mark.parametrize("error", [TypeError, AttributeError, ValueError, IndexError, RuntimeError])
def test_a_bug_in_a_stand_in_is_raised(error, monkeypatch):
    def broken(*args, **options):
        raise error("a bug")

    monkeypatch.setattr("pyops.torch._stand_ins.chosen_backend", broken)
    with ops.accelerate(), pytest.raises(error, match="a bug"):
        sample(X, GRID)


@pytest.mark.parametrize(
    ("name", "reason", "function"),
    [
        ("resize", "mean", lambda: torch.nn.functional.interpolate(X, 1, mode="area")),
        ("cross", "out", lambda: torch.cross(X, X.sin(), 1, out=torch.empty_like(X))),
        ("cross", "invalid call", lambda: torch.linalg.cross(X, X.sin(), axis=1)),
    ],
)
def test_other_forms_of_a_call_go_to_pytorch(name, reason, function):
    with ops.accelerate() as run:
        actual = function()
    assert (run.calls, run.reasons) == ({}, {(name, reason): 1})
    assert torch.equal(actual, function())


@pytest.mark.skipif("cuda" in pyops.available_backends(), reason="every backend runs")
def test_a_backend_that_cannot_run_is_an_error():
    with pyops.use_backend("cuda"), ops.accelerate(), pytest.raises(pyops.BackendError):
        sample(X, GRID)


class Everything(torch.nn.Module):
    def forward(self, x, grid):
        return everything(x, grid)


def test_compiled_model():
    model, tensors = Everything(), image_and_grid(Draw())
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with ops.accelerate():
        compiled(*tensors)
    with ops.accelerate() as run, torch.compiler.set_stance("fail_on_recompile"):
        results = compiled(*tensors), compiled(*tensors)
    assert run.calls == dict.fromkeys(KINDS, 2)
    assert_close(gradients(results[1], tensors), gradients(model(*tensors), tensors))


COMPILED = SERVED | {"defaults": Call("resize", lambda x: F.interpolate(x, 7), IMAGE)}


@pytest.mark.parametrize("call", COMPILED.values(), ids=COMPILED)
def test_every_call_is_in_the_compiled_graph(call):
    """There, a mode gets the arguments as they were written, and not by name."""
    graphs, tensors = [], call.draw(Draw())

    def keep(graph, _):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    with ops.accelerate():
        actual = torch.compile(lambda *t: call.function(*t), fullgraph=True, backend=keep)(*tensors)
    assert len(graphs) == 1 and f"torch.ops.pyops.{pass_of(call.name)}." in graphs[0]
    assert_close(actual, call.function(*tensors))


@pytest.mark.parametrize(
    "function",
    [
        torch.nn.Upsample(tuple(np.array([7, 5]))),
        lambda x: torch.cross(x, x.sin(), axis=1),
        lambda x: torch.cross((9 * x).short(), (9 * x.cos()).short(), dim=1),
        lambda x: F.interpolate(x[x.sum((1, 2, 3)) < 1e9], 7),
    ],
    ids=["numpy_size", "axis", "int16", "selected_batch"],
)
def test_calls_that_are_left_to_pytorch_still_compile(function):
    torch.compiler.reset()
    with ops.accelerate():
        actual = torch.compile(lambda x: function(x), fullgraph=True, backend="aot_eager")(X)
    assert_close(actual, function(X))


def test_a_decorated_layer_compiles_with_its_model(monkeypatch):
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Upsample(9, mode="bilinear"))
    expected, spy = model(X), Spy(monkeypatch, "upsample")
    model[1].forward = ops.accelerate()(model[1].forward)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(X), expected)
    assert len(spy.calls) == 1


def test_exported_model():
    model = Everything()
    exported = torch.export.export(model, (X, GRID)).module()
    with ops.accelerate() as run:
        actual = exported(X, GRID)
    assert run.calls.keys() >= {"grid_sample", "upsample_bilinear", "deform_conv2d", "cross"}
    assert_close(actual, model(X, GRID))


@pytest.mark.parametrize(
    "function", [partial(bilinear, size=8), lambda x: ops.upsample_bilinear(x, 8)]
)
@pytest.mark.parametrize(
    "transform", [lambda f, x: torch.func.jvp(f, (x,), (x.cos(),))[1], forward_mode]
)
def test_compiled_forward_mode_keeps_the_tangent(function, transform):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: transform(function, x), backend="aot_eager")
    with ops.accelerate():
        assert compiled(torch.zeros(1, 1, 4, 4)).sum() == 64


@needs_cuda
def test_unpooling_in_the_cuda_graphs_of_a_compiled_model():
    call = SERVED["unpool"]
    tensors = [tensor.detach() for tensor in call.draw(Draw("cuda"))]
    compiled = torch.compile(call.function, mode="reduce-overhead")
    with ops.accelerate() as run:
        results = [compiled(*tensors).clone() for _ in range(4)]
    assert 0 < run.calls[call.name] < 4  # A replay runs no Python.
    assert_close(results, [call.function(*tensors)] * 4)
