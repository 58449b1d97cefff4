"""What holds for `enable` alone: it reaches every call of the process."""

import ctypes
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.support.backends import peer

from .served import KINDS, SERVED, bilinear, everything, image_and_grid, sample
from .support import (
    Draw,
    assert_close,
    differentiable,
    enabled,
    gradients,
    on_each_device,
    ops,
    torch,
)

checkpoint = peer("torch.utils.checkpoint")
bridge, table = peer("pyops._core.torch_bridge").bridge, peer("pyops.torch._served").SERVED
X, GRID = (tensor.detach() for tensor in image_and_grid(Draw()))


def test_enable_twice_and_disable_without_enable():
    def kernels():
        return [torch._C._dispatch_dump(op) for row in table.values() for op in row.forward]

    stock = kernels()
    ops.disable()
    with enabled() as run:
        assert ops.enable() is run
        sample(X, GRID)
    sample(X, GRID)
    ops.disable()
    with enabled() as later:
        bilinear(X, 3)
    assert (run.calls, later.calls) == ({"grid_sample": 1}, {"upsample_bilinear": 1})
    assert kernels() == stock
    assert repr(run) == "Run(calls=Counter({'grid_sample': 1}), skipped=Counter())"


def test_counts_can_be_cleared():
    with enabled() as run:
        sample(X, GRID)
        run.calls.clear()
        bilinear(X, 3)
    assert run.calls == {"upsample_bilinear": 1}


def test_other_calls_meet_no_mode():
    with enabled():
        assert not torch.overrides.has_torch_function((X,))
        assert not torch._C._len_torch_dispatch_stack()


@on_each_device
@pytest.mark.parametrize(
    "name",
    [
        "sample",
        "sample_aligned",
        "sample_volume",
        "resize",
        "resize_factor",
        "resize_volume",
        "deform",
    ],
)
def test_backward_runs_on_pyops(name, device):
    call = SERVED[name]
    tensors = call.draw(Draw(device))

    def served():
        return sum(bridge.pyops_torch_take_count(op.encode()) for op in table[call.name].backward)

    with enabled():
        served()
        gradients(call.function(*tensors), tensors)
    assert served() == 1


def test_the_flag_for_determinism_is_where_the_bridge_looks():
    library = ctypes.CDLL(torch._C.__file__)
    assert library._ZN2at13globalContextEv and library._ZNK2at7Context23deterministicAlgorithmsEv


@on_each_device
def test_unpooling_is_allowed_with_deterministic_algorithms(device, deterministic):
    values, indices = (
        torch.tensor([[[1.0, 2.0]]], device=device),
        torch.tensor([[[1, 1]]], device=device),
    )
    with enabled():
        assert torch.nn.functional.max_unpool2d(values, indices, 1).tolist() == [[[0, 2]]]


def test_other_alerts_about_determinism_stay(deterministic):
    with enabled(), pytest.raises(RuntimeError, match="another operator"):
        torch._prims_common.alert_not_deterministic("another operator")


@on_each_device
@pytest.mark.parametrize("how", ["reentrant", "saving_nothing", "selective"])
def test_checkpointing(device, how):
    tensors = image_and_grid(Draw(device))
    expected = torch.autograd.grad(everything(*tensors).sin().sum(), tensors)
    options = {"use_reentrant": how == "reentrant"}
    if how == "selective":
        kept = [torch.ops.aten.upsample_bilinear2d.default]
        options["context_fn"] = partial(checkpoint.create_selective_checkpoint_contexts, kept)
    with enabled() as run:
        checkpoint.checkpoint(lambda *t: everything(*t).sin(), *tensors, **options).sum().backward()
    assert (run.calls["grid_sample"], run.calls["upsample_bilinear"]) == (
        2,
        2 - (how == "selective"),
    )
    assert not run.skipped
    assert_close([tensor.grad for tensor in tensors], expected)


class Tagged(torch.Tensor):
    """Carries a note from argument to result, as MONAI's MetaTensor does."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        if isinstance(result, Tagged):
            result.note = getattr(args[0], "note", None)
        return result


def tagged(function, x):
    x = x.as_subclass(Tagged)
    x.note = "kept"
    result = function(x)
    assert (type(result), result.note) == (Tagged, "kept")
    return result.as_subclass(torch.Tensor)


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sin().sum())(x),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "vmap": lambda f, x: torch.func.vmap(f)(torch.stack([x, x.sin()])),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "trace": lambda f, x: torch.jit.trace(lambda x: f(x), x, check_trace=False)(x.sin()),
    "subclass": tagged,
}


@on_each_device
@pytest.mark.filterwarnings(
    "ignore:.*torch.jit", "ignore::torch.jit.TracerWarning", "ignore:There is a performance drop"
)
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("name", ["sample", "resize", "unpool", "cross"])
def test_transforms_and_subclasses_reach_pyops(name, transform, device):
    call = SERVED[name]
    if name == "unpool":  # The function's own checks cannot be traced.
        call = call._replace(function=lambda x, at: torch._C._nn.max_unpool2d(x, at, (8, 10)))
    first, *others = (tensor.detach() for tensor in call.draw(Draw(device)))
    expected = transform(lambda x: call.function(x, *others), first)
    with enabled() as run:
        actual = transform(lambda x: call.function(x, *others), first)
    assert run.calls.keys() == {call.name} and not run.skipped
    assert_close(actual, expected, check_stride=True)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_transforms_and_subclasses_reach_the_stock_kernel(transform):
    function = partial(bilinear, scale_factor=(1.1, 2))
    with enabled() as run:
        actual = transform(function, X)
    assert run.skipped and not run.calls
    assert_close(actual, transform(function, X), atol=0, rtol=0)


def test_forward_mode():
    with enabled() as run:
        _, tangent = torch.func.jvp(partial(bilinear, size=8), (X,), (torch.ones_like(X),))
    assert run.calls == {"upsample_bilinear": 2}
    assert_close(tangent, X.new_ones(2, 3, 8, 8))


def test_compiled_model():
    tensors = image_and_grid(Draw())
    with enabled() as run:
        result = torch.compile(everything, fullgraph=True, backend="aot_eager")(*tensors)
        actual = gradients(result, tensors)
    assert run.calls.keys() >= set(KINDS) - {"upsample_bilinear"} and not run.skipped
    assert_close(actual, gradients(everything(*tensors), tensors))


@on_each_device
def test_threads_get_their_own_results_and_errors(device):
    def work(scale):
        tensors = [scale * tensor for tensor in image_and_grid(Draw(device))]
        with pytest.raises(IndexError, match=f"but got {scale + 6}"):
            torch.linalg.cross(X, X, dim=scale + 6)
        return gradients(everything(*tensors), differentiable(tensors))

    scales = [1, 2] * 16
    expected = [work(scale) for scale in scales[:2]] * 16
    with enabled() as run, ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(work, scales)), expected)
    assert (run.calls["grid_sample"], run.reasons) == (32, {("cross", "invalid call"): 32})


def test_inside_accelerate_it_serves_what_that_skips():
    with enabled() as run, ops.accelerate() as block:
        sample(X, GRID), bilinear(X.as_subclass(Tagged), 3)
    assert (block.calls, run.calls) == ({"grid_sample": 1}, {"upsample_bilinear": 1})


def test_counts_can_be_pickled():
    """As `all_gather_object` does, to add those of several ranks."""
    with enabled() as run:
        torch.linalg.cross(torch.ones(3), torch.ones(3))
        copied = pickle.loads(pickle.dumps(run))
    assert copied.calls == {"cross": 1}
