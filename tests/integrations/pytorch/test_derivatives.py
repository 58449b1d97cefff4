"""The derivatives of pyops.torch's functions."""

import weakref
from functools import partial

import pytest

from tests.integrations.cases import CASES, on_each_case, on_each_function

from .support import (
    Draw,
    Spy,
    assert_close,
    bind,
    gradients,
    on_each_device,
    ops,
    pass_of,
    torch,
    upstream_for,
)


@on_each_device
@on_each_case
def test_gradcheck(case, device):
    call, tensors = bind(case, device)
    twice, fast = not case.is_deformable, {"nondet_tol": 1e-12, "fast_mode": True}
    assert torch.autograd.gradcheck(call, tensors, nondet_tol=1e-12, fast_mode=device == "cuda")
    forward = {"check_forward_ad": twice, "check_batched_forward_grad": twice}
    assert torch.autograd.gradcheck(call, tensors, check_batched_grad=True, **forward, **fast)
    if twice:
        assert torch.autograd.gradgradcheck(call, tensors, check_fwd_over_rev=True, **fast)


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


def test_second_derivative_of_unpooling_sums_duplicates_and_skips_bad_indices():
    x = torch.ones(1, 1, 3, requires_grad=True)
    result = ops.max_unpool2d(x, torch.tensor([[[1, 1, -1]]]), 1, check_indices=False)
    upstream = torch.ones_like(result, requires_grad=True)
    (grad,) = torch.autograd.grad(result, x, upstream, create_graph=True)
    assert torch.autograd.grad(grad.sum(), upstream)[0].flatten().tolist() == [0, 2, 0]


@pytest.mark.parametrize("name", ["deform", "attend"])
def test_missing_second_derivative_raises(name):
    call, tensors = bind(CASES[name])
    first = gradients(call(*tensors), tensors, create_graph=True)
    with pytest.raises(NotImplementedError, match=f"^{CASES[name].function}: second derivatives"):
        sum(grad.sum() for grad in first).backward()


def forward_mode(function, primal, tangent):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(primal, tangent)
        return torch.autograd.forward_ad.unpack_dual(function(dual)).tangent


def func_jvp(function, primal, tangent):
    return torch.func.jvp(function, (primal,), (tangent,))[1]


@on_each_function
@pytest.mark.parametrize("jvp", [forward_mode, func_jvp])
def test_forward_mode_is_right_or_raises(case, jvp):
    call, tensors = bind(case)
    first, *others = (tensor.detach() for tensor in tensors)
    if not case.is_deformable:
        above, below = (call(first + step * first.cos(), *others) for step in (1e-6, -1e-6))
        assert_close(jvp(lambda x: call(x, *others), first, first.cos()), (above - below) / 2e-6)
    else:
        with pytest.raises(NotImplementedError, match="forward-mode"):
            jvp(lambda x: call(x, *others), first, first.cos())


@on_each_function
def test_a_tangent_of_the_upstream_gradient_is_carried(case):
    call, tensors = bind(case)
    result = call(*tensors)

    def pull_back(upstream):
        return torch.autograd.grad(result, tensors[0], upstream, retain_graph=True)[0]

    tangent = upstream_for(result)
    assert_close(forward_mode(pull_back, torch.ones_like(result), tangent), pull_back(tangent))


@on_each_function
def test_func_grad(case):
    call, (first, *others) = bind(case)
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


@pytest.mark.parametrize("name", ["sample", "deform"])
def test_only_needed_gradients_are_computed(name, monkeypatch):
    case = CASES[name]
    call, tensors = bind(case)
    expected = gradients(call(*tensors), tensors)
    spy = Spy(monkeypatch, f"{pass_of(case.function)}_backward")
    for wanted, grad in zip(tensors, expected, strict=True):
        some = [tensor if tensor is wanted else tensor.detach() for tensor in tensors]
        assert_close(gradients(call(*some), some), (grad,))
    assert spy.option("needs") == [(argument,) for argument in case.draw(Draw())]


@on_each_function
def test_only_saved_tensors_are_held(case):
    call, (first, *others) = bind(case)
    made = first.clone()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda _: None):
        result = call(made, *others)
    held = weakref.ref(made)
    del made
    assert held() is None and result.grad_fn


on_each_sampler = pytest.mark.parametrize(
    "name", ["sample_cubic_wrap", "sample_fills", "warp_frames", "warp_spline", "splat_flow"]
)


def cubed(name, device="cpu"):
    """Return a loss with second derivatives by all of a case's tensors, and the tensors."""
    call, tensors = bind(CASES[name], device)
    return lambda *values: call(*values).pow(3).sum(), tensors


@on_each_device
@on_each_sampler
def test_every_way_to_a_product_with_the_hessian(name, device):
    loss, tensors = cubed(name, device)
    vectors = tuple(tensor.detach().cos() for tensor in tensors)
    expected = torch.autograd.functional.vhp(loss, tensors, vectors)[1]
    forward_over_reverse = torch.func.jvp(torch.func.grad(loss, (0, 1)), tensors, vectors)[1]
    reverse_over_forward = torch.func.grad(lambda *t: torch.func.jvp(loss, t, vectors)[1], (0, 1))
    assert_close(forward_over_reverse, expected)
    assert_close(reverse_over_forward(*tensors), expected)
    assert_close(torch.autograd.functional.hvp(loss, tensors, vectors)[1], expected)


@on_each_sampler
def test_what_lies_past_the_second_derivative_raises(name):
    loss, (image, points) = cubed(name)

    def by_points(function, mode):
        return lambda at: mode(function, at, torch.ones_like(at)).sum()

    def reverse(function, at, _):
        return torch.func.grad(function)(at)

    for modes in ([reverse] * 3, [func_jvp] * 2):
        function = partial(loss, image.detach())
        for mode in modes:
            function = by_points(function, mode)
        with pytest.raises(
            NotImplementedError, match=f"{CASES[name].function}.*: third derivatives"
        ):
            function(points.detach())


def test_forward_mode_over_forward_mode_serves_the_image():
    loss, (image, grid) = cubed("sample_fill")

    def slope(mode):
        return lambda image: mode(partial(loss, image), grid.detach(), grid.detach().cos())

    def reverse(function, at, tangent):
        return (torch.func.grad(function)(at) * tangent).sum()

    at = image.detach(), image.detach().cos()
    assert_close(func_jvp(slope(func_jvp), *at), reverse(slope(reverse), *at))


def test_an_integer_result_has_no_tangent():
    labels, grid = torch.ones(1, 1, 3, 3, dtype=torch.uint8), torch.zeros(1, 2, 2, 2)
    assert forward_mode(partial(ops.grid_sample, labels), grid, grid + 1) is None


def test_an_eikonal_step_computes_only_what_it_uses(monkeypatch):
    call, (planes, points) = bind(CASES["sample"])
    first, second = (Spy(monkeypatch, f"grid_sample{n}_backward") for n in ("", "_tangent"))
    (normal,) = torch.autograd.grad(call(planes, points).sum(), points, create_graph=True)
    torch.autograd.grad(normal.square().sum(), planes)
    assert (first.option("needs"), second.option("needs")) == ([("grid",)], [("input",)])


@pytest.mark.skipif(torch.__version__ < (2, 14), reason="PyTorch has no formula")
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_second_derivatives_of_grid_sample_are_pytorchs(mode, padding_mode):
    tensors = bind(CASES["sample"])[1]

    def product(sample):
        def loss(*values):
            return sample(*values, mode, padding_mode, False).pow(3).sum()

        return torch.autograd.functional.vhp(loss, tensors, tuple(t.cos() for t in tensors))

    assert_close(product(ops.grid_sample), product(torch.nn.functional.grid_sample))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_tangent_passes_through_both_gradients_of_cross():
    forward_ad, tensors = torch.autograd.forward_ad, bind(CASES["cross"])[1]

    def tangents(cross):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(t, t.detach().cos()) for t in tensors]
            grads = torch.autograd.grad(cross(*duals).square().sum(), duals)
            return [forward_ad.unpack_dual(grad).tangent for grad in grads]

    assert_close(tangents(ops.cross), tangents(torch.linalg.cross))
