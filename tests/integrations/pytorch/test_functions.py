"""The differentiable functions and layers of pyops.torch."""

import itertools
import weakref
from typing import Any, NamedTuple

import pytest

import pyops
from tests.support.backends import peer
from tests.support.processes import run_python

from .support import (
    Draw,
    Spy,
    gradients,
    needs_cuda,
    on_each_device,
    ops,
    pass_of,
    torch,
    upstream_for,
)

assert_close = torch.testing.assert_close


class Case(NamedTuple):
    function: str
    draw: Any  # Draw -> tensors by name
    options: dict
    twice: bool = True  # has second derivatives

    def bind(self, *draw_options):
        """Return a function of the tensors alone, and the tensors."""
        tensors = self.draw(Draw(*draw_options))
        function, names, options = getattr(ops, self.function), list(tensors), self.options

        def call(*values):
            return function(**dict(zip(names, values, strict=True)), **options)

        return call, tuple(tensors.values())


def sampling(image, grid, twice=False, **options):
    def draw(d):
        return {"input": d.image(*image), "grid": d.uniform(*grid)}

    return Case("grid_sample", draw, options, twice)


def warping(image, matrix, **options):
    def draw(d):
        return {"input": d.image(*image), "matrix": d.uniform(*matrix)}

    return Case("warp", draw, options, twice=False)


def deforming(dims, extras, **options):
    def draw(d):
        points, taps = (2,) * dims, 2**dims
        tensors = {
            "input": d.image(1, 2, *(3,) * dims),
            "offset": d.uniform(1, dims * taps, *points),
            "weight": d.uniform(2, 2, *points),
        }
        return tensors | (
            {"bias": d.uniform(2), "mask": d.uniform(1, taps, *points)} if extras else {}
        )

    return Case(f"deform_conv{dims}d", draw, options, twice=False)


def on_image(function, shape, **options):
    return Case(function, lambda d: {"input": d.image(*shape)}, options)


def unpooling(dims, shape, among, **options):
    def draw(d):
        return {"input": d.image(*shape), "indices": d.indices(*shape, dims=dims, among=among)}

    return Case(f"max_unpool{dims}d", draw, options)


def crossing(x, y, **options):
    return Case("cross", lambda d: {"x": d.uniform(*x), "y": d.uniform(*y)}, options)


IMAGE, GRID, VOLUME, GRID_3D = (2, 2, 3, 4), (2, 2, 3, 2), (1, 2, 2, 3, 4), (1, 2, 1, 3, 3)
TORCH_HAS_SECOND_DERIVATIVE = torch.__version__ >= (2, 14)
CASES = {
    "sample": sampling(IMAGE, GRID, TORCH_HAS_SECOND_DERIVATIVE),
    "sample_one_channel": sampling((2, 1, 3, 4), (2, 5, 3, 2), padding_mode="reflection"),
    "sample_nearest": sampling(IMAGE, GRID, mode="nearest", padding_mode="border"),
    "sample_volume": sampling(VOLUME, GRID_3D, TORCH_HAS_SECOND_DERIVATIVE, mode="trilinear"),
    "sample_cubic_wrap": sampling(VOLUME, GRID_3D, mode="cubic", padding_mode="wrap"),
    "sample_fill": sampling(IMAGE, GRID, padding_mode="constant", fill_value=0.5, coords="pixel"),
    "sample_flow": sampling(IMAGE, (1, 3, 4, 2), coords="displacement"),
    "sample_shared_image": sampling((1, 2, 3, 4), GRID, align_corners=True),
    "sample_fills": sampling(IMAGE, GRID, padding_mode="constant", fill_value=(1, -0.5), ties="up"),
    "warp": warping(IMAGE, (2, 2, 3), size=(2, 3), coords="normalized", fill_value=[0.5, 2]),
    "warp_shared_volume": warping(VOLUME, (2, 4, 4), mode="cubic", padding_mode="border"),
    "warp_frames": warping((2, 3, 4, 2), (3, 3), size=2, layout="NHWC"),
    "deform": deforming(2, extras=True, im2col_step=1),
    "deform_v1_strided": deforming(2, extras=False, stride=2, padding=1, dilation=(2, 1)),
    "deform_volume": deforming(3, extras=True),
    "resize": on_image("resize", IMAGE, size=(2, 5), mode="lanczos"),
    "resize_frame": on_image("resize", (5, 4, 3), scale_factor=0.6, layout="HWC"),
    "resize_signal": on_image("resize", (2, 2, 7), size=3, mode="area"),
    "resize_volume": on_image("resize", (2, 3, 4), size=3, mode="nearest", layout="DHW"),
    "upsample": on_image("upsample_bilinear", IMAGE, size=(5, 3)),
    "upsample_factor": on_image("upsample_bilinear", IMAGE, scale_factor=1.7, align_corners=False),
    "upsample_scales": on_image("upsample_bilinear", (1, 1, 1, 25), scales=(1, 1.16)),
    "upsample_volume": on_image("upsample_trilinear", VOLUME, size=3),
    "pool": on_image("max_pool2d", IMAGE, kernel_size=2, padding=1, ceil_mode=True),
    "pool_overlapping": on_image("max_pool2d", (2, 4, 5), kernel_size=2, stride=1, dilation=(1, 2)),
    "pool_volume": on_image("max_pool3d", VOLUME, kernel_size=2, ceil_mode=True),
    "unpool": unpooling(2, IMAGE, 48, kernel_size=2),
    "unpool_sized": unpooling(2, (2, 2, 2), 15, kernel_size=2, output_size=(3, 5)),
    "unpool_volume": unpooling(3, (1, 2, 1, 2, 2), 32, kernel_size=2, check_indices=False),
    "cross": crossing((4, 3), (4, 3)),
    "cross_broadcast": crossing((2, 3, 1), (1, 3, 4), axis=None),
    "cross_ranks": crossing((3, 2, 4), (3, 4), axis=0),
}
on_each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
# One of each function, for the checks that trace.
on_each_function = pytest.mark.parametrize(
    "case",
    {case.function: case for case in reversed(CASES.values())}.values(),
    ids=lambda case: case.function,
)


@on_each_device
@on_each_case
def test_values_are_the_plain_functions(case, device):
    call, tensors = case.bind(device)
    arrays = {name: tensor.detach().numpy() for name, tensor in case.draw(Draw()).items()}
    expected = getattr(pyops, case.function)(**arrays, **case.options)
    assert_close(call(*tensors).cpu(), torch.from_numpy(expected))


@on_each_device
@on_each_case
def test_gradcheck(case, device):
    call, tensors = case.bind(device)
    options = {"nondet_tol": 1e-12, "fast_mode": device == "cuda"}
    assert torch.autograd.gradcheck(call, tensors, **options)
    if case.twice:
        assert torch.autograd.gradgradcheck(call, tensors, **options)


@on_each_device
@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True)])
def test_gradcheck_of_complex_cross(device, needs):
    torch.manual_seed(0)
    x, y = (
        torch.randn(2, 3, dtype=torch.complex128, device=device, requires_grad=n) for n in needs
    )
    assert torch.autograd.gradcheck(lambda x, y: ops.cross(x.conj(), y), (x, y))
    assert torch.autograd.gradgradcheck(ops.cross, (x, y))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradcheck_of_the_backward_pass_of_cross(dtype):
    torch.manual_seed(0)
    tensors = [torch.randn(n, 3, dtype=dtype, requires_grad=True) for n in (2, 1, 2)]
    assert torch.autograd.gradcheck(
        lambda *t: torch.ops.pyops.cross_backward(*t, 1, "cpu"), tensors
    )


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_the_shape_rule_of_pooling(ceil_mode):
    for n, kernel, stride, padding, dilation in itertools.product(
        (5, 6), (2, 3), (1, 2, 4), (0, 1), (1, 2)
    ):
        image, window = torch.ones(1, n, n), (kernel, stride, padding, dilation, ceil_mode)
        assert (
            ops.max_pool2d(image.to("meta"), *window).shape == ops.max_pool2d(image, *window).shape
        )


def test_second_derivative_of_unpooling_sums_duplicates_and_skips_bad_indices():
    x = torch.ones(1, 1, 3, requires_grad=True)
    result = ops.max_unpool2d(x, torch.tensor([[[1, 1, -1]]]), 1, check_indices=False)
    upstream = torch.ones_like(result, requires_grad=True)
    (grad,) = torch.autograd.grad(result, x, upstream, create_graph=True)
    assert torch.autograd.grad(grad.sum(), upstream)[0].flatten().tolist() == [0, 2, 0]


@pytest.mark.parametrize("name", ["deform", "sample_flow", "sample_cubic_wrap", "sample_fill"])
def test_missing_second_derivative_raises(name):
    call, tensors = CASES[name].bind()
    first = gradients(call(*tensors), tensors, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        sum(grad.sum() for grad in first).backward()


LINEAR = ("resize", "upsample", "max_unpool", "cross")


def forward_mode(function, primal, tangent):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(primal, tangent)
        return torch.autograd.forward_ad.unpack_dual(function(dual)).tangent


def func_jvp(function, primal, tangent):
    return torch.func.jvp(function, (primal,), (tangent,))[1]


@on_each_function
@pytest.mark.parametrize("jvp", [forward_mode, func_jvp])
def test_forward_mode_is_right_or_raises(case, jvp):
    call, tensors = case.bind()
    first, *others = (tensor.detach() for tensor in tensors)
    if pass_of(case.function) in LINEAR:
        assert_close(
            jvp(lambda x: call(x, *others), first, first.cos()), call(first.cos(), *others)
        )
    else:
        with pytest.raises(NotImplementedError, match="forward-mode"):
            jvp(lambda x: call(x, *others), first, first.cos())


@on_each_function
def test_a_tangent_of_the_upstream_gradient_is_carried(case):
    call, tensors = case.bind()
    result = call(*tensors)

    def pull_back(upstream):
        return torch.autograd.grad(result, tensors[0], upstream, retain_graph=True)[0]

    tangent = upstream_for(result)
    assert_close(forward_mode(pull_back, torch.ones_like(result), tangent), pull_back(tangent))


@on_each_function
def test_func_grad(case):
    call, (first, *others) = case.bind()
    expected = torch.autograd.grad(call(first, *others).sin().sum(), first)[0]
    assert_close(torch.func.grad(lambda x: call(x, *others).sin().sum())(first), expected)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("outer", ["jacfwd", "jacrev"])
@pytest.mark.parametrize("inner", ["jacfwd", "jacrev"])
def test_nested_transforms_lose_no_term(outer, inner):
    def hessian(cross):
        def function(x):
            return cross(x.sin(), x.roll(1, -1).exp()).square().sum()

        return getattr(torch.func, outer)(getattr(torch.func, inner)(function))(x)

    x = Draw().uniform(2, 3).detach()
    assert_close(hessian(ops.cross), hessian(torch.linalg.cross))


def operator_calls(call, tensors):
    """Return the custom operators that a forward and a backward pass call, with their arguments."""
    calls = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "pyops":
                calls.append((operator, args))
            return operator(*args, **(kwargs or {}))

    with Recorder():
        gradients(call(*tensors), tensors)
    (forward, forward_args), (backward, backward_args) = calls

    def leaves(args, trainable):
        return tuple(
            a.detach().requires_grad_(trainable and a.is_floating_point())
            if torch.is_tensor(a)
            else a
            for a in args
        )

    return (forward, leaves(forward_args, True)), (backward, leaves(backward_args, False))


@on_each_device
@on_each_function
def test_opcheck(case, device):
    for operator, arguments in operator_calls(*case.bind(device)):
        torch.library.opcheck(operator, arguments)


@on_each_device
@on_each_case
@pytest.mark.parametrize("channels_last", [False, True])
def test_fake_kernels_know_shapes_and_strides(case, device, channels_last):
    for operator, arguments in operator_calls(*case.bind(device, torch.float32, channels_last)):
        torch.library.opcheck(operator, arguments, test_utils="test_faketensor")


@on_each_device
@on_each_case
@pytest.mark.parametrize("channels_last", [False, True])
def test_eager_calls_equal_the_custom_operators(case, device, channels_last):
    call, tensors = case.bind(device, torch.float64, channels_last)
    direct = call(*tensors)
    with torch.overrides.BaseTorchFunctionMode():  # any mode gets to see the custom operator
        dispatched = call(*tensors)
    assert_close(direct, dispatched, check_stride=True)
    assert_close(gradients(direct, tensors), gradients(dispatched, tensors), check_stride=True)


@on_each_function
def test_eager_calls_go_around_the_dispatcher(case, monkeypatch):
    call, tensors = case.bind()
    expected = call(*tensors)
    monkeypatch.delattr("pyops.torch._schema.Schema.pack")
    assert_close(gradients(call(*tensors), tensors), gradients(expected, tensors))
    assert_close(call(*(tensor.detach() for tensor in tensors)), expected)


@on_each_function
def test_tensors_without_memory(case):
    call, tensors = case.bind()
    result = call(*tensors)
    assert call(*(tensor.to("meta") for tensor in tensors)).shape == result.shape
    zeros = torch._efficientzerotensor(result.shape, dtype=result.dtype)
    assert not torch.autograd.grad(result, tensors[0], zeros)[0].any()


def test_the_profiler_sees_the_operators():
    call, tensors = CASES["sample"].bind()
    with torch.autograd.profiler.profile() as profile:
        gradients(call(*tensors), tensors)
    names = {event.name for event in profile.function_events}
    assert names >= {"pyops::grid_sample", "pyops::grid_sample_backward"}


@pytest.mark.parametrize("name", ["sample", "deform", "upsample_volume", "pool", "unpool"])
def test_channels_last_is_kept(name):
    call, tensors = CASES[name].bind("cpu", torch.float32, True)
    assert call(*tensors).stride(1) == 1


class EveryFunction(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.flat, self.solid = ops.DeformConv2d(3, 3, 1), ops.DeformConv3d(3, 3, 1)

    def forward(self, x):
        flow = x[:, :2]
        x = ops.grid_sample(x, flow.permute(0, 2, 3, 1), coords="displacement")
        x = ops.cross(x, self.flat(x, flow), axis=1)
        x = ops.max_unpool2d(*ops.max_pool2d(x, 2, return_indices=True), 2)
        x = ops.upsample_bilinear(x, scale_factor=1.5).unsqueeze(2)
        x = ops.upsample_trilinear(x, (2, *x.shape[3:]))
        return ops.max_unpool3d(*ops.max_pool3d(self.solid(x, x), 2, return_indices=True), 2)


def model_and_image(device, *size):
    torch.manual_seed(0)
    return EveryFunction().to(device, torch.float64), Draw(device).image(2, 3, *size)


@on_each_device
def test_compile_has_no_graph_break(device):
    model, image = model_and_image(device, 8, 12)
    compiled, leaves = torch.compile(model, fullgraph=True), [image, *model.parameters()]
    actual, expected = compiled(image), model(image)
    assert_close(actual, expected, check_stride=True)
    assert_close(gradients(actual, leaves), gradients(expected, leaves))


def test_compile_with_dynamic_shapes():
    model, image = model_and_image("cpu", 8, 12)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(compiled(image), model(image))
    larger = Draw().image(2, 3, 12, 16)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(gradients(compiled(larger), [larger]), gradients(model(larger), [larger]))


@on_each_device
def test_export(device):
    model, image = model_and_image(device, 8, 12)
    program = torch.export.export(model, (image.detach(),))
    assert "pyops.deform_conv" in str(program.graph)
    assert_close(gradients(program.module()(image), [image]), gradients(model(image), [image]))


@pytest.mark.parametrize("name", ["sample", "deform"])
def test_only_needed_gradients_are_computed(name, monkeypatch):
    case = CASES[name]
    call, tensors = case.bind()
    expected = gradients(call(*tensors), tensors)
    spy = Spy(monkeypatch, f"{pass_of(case.function)}_backward")
    for wanted, grad in zip(tensors, expected, strict=True):
        some = [tensor if tensor is wanted else tensor.detach() for tensor in tensors]
        assert_close(gradients(call(*some), some), (grad,))
    assert spy.option("needs") == [(argument,) for argument in case.draw(Draw())]


@on_each_device
@on_each_function
def test_arguments_are_not_copied(case, device):
    call, tensors = case.bind(device)
    with torch.autograd.profiler.profile() as profile:
        call(*tensors)
    names = {event.name for event in profile.function_events}
    assert f"_pyops::{pass_of(case.function)}" in names
    assert not names & {"aten::copy_", "aten::clone"}


@pytest.mark.parametrize("name", ["sample", "deform", "upsample", "pool", "unpool", "cross"])
def test_the_card_and_its_report(name):
    call, tensors = CASES[name].bind("cpu", torch.float32)
    expected = call(*tensors)
    with pyops.xpu.device() as card, pyops.use_backend("xpu"):
        result = call(*tensors)
        launches = len(card.report().events)
        grads = gradients(result, tensors)
    assert 0 < launches < len(card.report().events)
    assert_close((result, grads), (expected, gradients(expected, tensors)), atol=1e-4, rtol=1e-4)


def test_the_instruction_set_is_read_at_each_call(monkeypatch):
    call, tensors = CASES["sample"].bind()
    call(*tensors)
    monkeypatch.setenv("PYOPS_CPU_ISA", "abacus")
    with pytest.raises(ValueError, match="abacus"):
        call(*tensors)


def test_an_option_is_checked_although_its_equal_is_known():
    ops.upsample_bilinear(X, (2, 3)), ops.upsample_bilinear(X, 2)
    for size in (2.0, 3), 2.0:
        with pytest.raises(TypeError, match="an integer for size"):
            ops.upsample_bilinear(X, size)
    size = torch.tensor(2)
    assert [ops.upsample_bilinear(X, size.add_(1)).shape[-1] for _ in range(2)] == [3, 4]


def test_the_sign_of_a_zero_fill_is_kept():
    image, grid = torch.ones(1, 1, 1, 1), torch.full((1, 1, 1, 2), 9.0)
    fills = [ops.grid_sample(image, grid, "nearest", "constant", fill_value=f) for f in (0.0, -0.0)]
    assert [fill.signbit().item() for fill in fills] == [False, True]


@on_each_function
def test_only_saved_tensors_are_held(case):
    call, (first, *others) = case.bind()
    made = first.clone()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda _: None):
        result = call(made, *others)
    held = weakref.ref(made)
    del made
    assert held() is None and result.grad_fn


@pytest.mark.skipif(not TORCH_HAS_SECOND_DERIVATIVE, reason="PyTorch has no formula")
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", ["sample", "sample_volume"])
def test_second_derivatives_of_grid_sample_under_torch_func(name):
    call, tensors = CASES[name].bind()

    def loss(*values):
        return call(*values).pow(3).sum()

    actual = torch.func.jacrev(torch.func.grad(loss, (0, 1)), (0, 1))(*tensors)
    assert_close(actual, torch.autograd.functional.hessian(loss, tensors))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_tangent_passes_through_both_gradients_of_cross():
    forward_ad, tensors = torch.autograd.forward_ad, CASES["cross"].bind()[1]

    def tangents(cross):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(t, t.detach().cos()) for t in tensors]
            grads = torch.autograd.grad(cross(*duals).square().sum(), duals)
            return [forward_ad.unpack_dual(grad).tangent for grad in grads]

    assert_close(tangents(ops.cross), tangents(torch.linalg.cross))


@pytest.mark.parametrize("name", ["sample", "deform", "unpool", "cross"])
def test_a_meta_tensor_beside_real_ones_is_refused(name):
    call, tensors = CASES[name].bind()
    for i in range(len(tensors)):
        with pytest.raises(ValueError, match=r"on meta.*on cpu|on cpu.*on meta"):
            call(*tensors[:i], tensors[i].to("meta"), *tensors[i + 1 :])


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_jit_trace_of_attention():
    def attend(value, locations, weights):
        return ops.deform_attention(value, [(2, 3)], locations, weights)

    draw, shapes = Draw(), [(2, 6, 2, 3), (2, 5, 2, 1, 4, 2), (2, 5, 2, 1, 4)]
    first, second = ([draw.uniform(*shape) for shape in shapes] for _ in range(2))
    assert_close(torch.jit.trace(attend, first)(*second), attend(*second))


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_jit_trace_does_not_fix_a_size_in_silence():
    a, b = torch.rand(1, 1, 2, 2), torch.ones(1, 1, 3, 4)
    with pytest.raises(NotImplementedError, match="would fix size"):
        torch.jit.trace(lambda a, b: ops.upsample_bilinear(a, b.shape[2:]), (a, b))
    traced = torch.jit.trace(
        lambda a: ops.max_pool2d(ops.upsample_bilinear(a, scale_factor=2), 2), a
    )
    expected = ops.max_pool2d(ops.upsample_bilinear(b.requires_grad_(), scale_factor=2), 2)
    assert_close((traced(b), gradients(traced(b), [b])), (expected, gradients(expected, [b])))


@on_each_function
def test_backward_runs_on_the_backend_of_its_forward(case, monkeypatch):
    call, tensors = case.bind()
    spy = Spy(monkeypatch, f"{pass_of(case.function)}_backward")
    with pyops.use_backend("cpu"):
        result = call(*tensors)
    monkeypatch.setenv("PYOPS_BACKEND", "cuda")
    gradients(result, tensors)
    assert spy.option("backend") == ["cpu"]


@on_each_device
@pytest.mark.parametrize("name", ["sample", "deform"])
def test_deterministic_algorithms_are_followed(name, device, monkeypatch, request):
    call, tensors = CASES[name].bind(device, torch.float32)
    spy = Spy(monkeypatch, f"{pass_of(CASES[name].function)}_backward")
    usual = gradients(call(*tensors), tensors)
    request.getfixturevalue("deterministic")
    assert_close(gradients(call(*tensors), tensors), usual)
    assert spy.option("deterministic") == [False, True]


@on_each_device
@pytest.mark.parametrize("name", ["sample", "upsample", "pool", "pool_volume", "unpool"])
def test_autocast_gives_pytorchs_types(name, device):
    case, functional = CASES[name], torch.nn.functional
    call, tensors = case.bind(device, torch.bfloat16 if device == "cpu" else torch.float16)
    options = case.options | ({"align_corners": False} if name == "sample" else {})
    with torch.autocast(device):
        if name == "upsample":
            expected = functional.interpolate(*tensors, mode="bilinear", **options)
        else:
            expected = getattr(functional, case.function)(*tensors, **options)
        result = call(*tensors)
    assert result.dtype == expected.dtype
    assert {grad.dtype for grad in gradients(result, tensors)} == {tensors[0].dtype}


@on_each_device
def test_layer_under_autocast_keeps_its_inputs_type(device):
    layer = ops.DeformConv2d(2, 2, 1, device=device)
    image = Draw(device, torch.bfloat16).image(*IMAGE)
    with torch.autocast(device, torch.bfloat16):
        result = layer(image, image)
    result.sum().backward()
    assert (result.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_close(result.float(), layer(image.float(), image.float()), atol=0.02, rtol=0.02)


def test_integer_labels_are_sampled_exactly():
    labels, fill = torch.tensor([[[[2**60 + 1, 5]]]]), 2**60 + 3
    grid = torch.tensor([[[[0.0, 0.0], [9.0, 0.0]]]], requires_grad=True)
    result = ops.grid_sample(labels, grid, "nearest", "constant", coords="pixel", fill_value=fill)
    assert result.flatten().tolist() == [2**60 + 1, fill]


@needs_cuda
def test_cuda_graph_capture():
    call, tensors = CASES["deform"].bind("cuda", torch.float32)
    with torch.no_grad():
        expected, graph = call(*tensors), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = call(*tensors)
    graph.replay()
    assert_close(result, expected)


X = torch.ones(1, 3, 4, 4)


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


@on_each_device
@pytest.mark.parametrize("bias", [True, False])
def test_layer_loads_torchvisions_state_dict(device, bias):
    settings = (4, 6, (3, 2), (2, 1), (1, 0), 1, 2, bias)
    theirs = peer("torchvision").ops.DeformConv2d(*settings).to(device, torch.float64)
    ours = ops.DeformConv2d(*settings, device=device, dtype=torch.float64)
    ours.load_state_dict(theirs.state_dict())
    draw = Draw(device)
    tensors = draw.image(2, 4, 5, 5), draw.uniform(2, 24, 3, 4), draw.uniform(2, 12, 3, 4)
    actual, expected = ours(*tensors), theirs(*tensors)
    assert_close(actual, expected)
    assert_close(
        gradients(actual, [*tensors, *ours.parameters()]),
        gradients(expected, [*tensors, *theirs.parameters()]),
    )


def test_layer_with_zero_offsets_starts_as_a_convolution():
    torch.manual_seed(0)
    ours = ops.DeformConv3d(2, 4, 3, padding=1)
    torch.manual_seed(0)
    plain = torch.nn.Conv3d(2, 4, 3, padding=1)
    volume = Draw("cpu", torch.float32).image(1, 2, 3, 4, 5)
    assert_close(ours(volume, torch.zeros(1, 81, 3, 4, 5)), plain(volume))


@needs_cuda
def test_bad_input_on_cuda():
    with pytest.raises(ValueError, match="grid is on cpu, but input is on cuda:0"):
        ops.grid_sample(X.cuda(), X[..., :2])
    with pytest.raises(IndexError, match="-1"):
        ops.max_unpool2d(X.cuda(), -X.cuda().long(), 2)
    with pytest.raises(torch.OutOfMemoryError):
        ops.upsample_bilinear(X.cuda(), 2**20)
    assert ops.upsample_bilinear(X, 2, backend="cuda").sum() == 12


def test_torchvision_is_not_needed():
    script = (
        "import sys; sys.modules['torchvision'] = None; import torch, pyops.torch\n"
        "x = torch.ones(1, 2, 2, 2)\n"
        "with pyops.torch.accelerate(): print(*pyops.torch.DeformConv2d(2, 5, 1)(x, x).shape)"
    )
    assert run_python("-c", script).stdout == "1 5 2 2\n"
