"""The derivatives of pyops.torch's functions."""

import weakref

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

TORCH_HAS_SECOND_DERIVATIVE = torch.__version__ >= (2, 14)


@on_each_device
@on_each_case
def test_gradcheck(case, device):
    call, tensors = bind(case, device)
    options = {"nondet_tol": 1e-12, "fast_mode": device == "cuda"}
    assert torch.autograd.gradcheck(call, tensors, **options)
    borrowed = TORCH_HAS_SECOND_DERIVATIVE and case in (CASES["sample"], CASES["sample_volume"])
    if borrowed or pass_of(case.function) in (*LINEAR, "max_pool"):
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


def test_second_derivative_of_unpooling_sums_duplicates_and_skips_bad_indices():
    x = torch.ones(1, 1, 3, requires_grad=True)
    result = ops.max_unpool2d(x, torch.tensor([[[1, 1, -1]]]), 1, check_indices=False)
    upstream = torch.ones_like(result, requires_grad=True)
    (grad,) = torch.autograd.grad(result, x, upstream, create_graph=True)
    assert torch.autograd.grad(grad.sum(), upstream)[0].flatten().tolist() == [0, 2, 0]


@pytest.mark.parametrize("name", ["deform", "sample_flow", "sample_cubic_wrap", "sample_fill"])
def test_missing_second_derivative_raises(name):
    call, tensors = bind(CASES[name])
    first = gradients(call(*tensors), tensors, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        sum(grad.sum() for grad in first).backward()


LINEAR = ("resize", "spline_filter", "upsample", "max_unpool", "cross")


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
    if pass_of(case.function) in (*LINEAR, "max_pool"):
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


@pytest.mark.skipif(not TORCH_HAS_SECOND_DERIVATIVE, reason="PyTorch has no formula")
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", ["sample", "sample_volume"])
def test_second_derivatives_of_grid_sample_under_torch_func(name):
    call, tensors = bind(CASES[name])

    def loss(*values):
        return call(*values).pow(3).sum()

    actual = torch.func.jacrev(torch.func.grad(loss, (0, 1)), (0, 1))(*tensors)
    assert_close(actual, torch.autograd.functional.hessian(loss, tensors))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_tangent_passes_through_both_gradients_of_cross():
    forward_ad, tensors = torch.autograd.forward_ad, bind(CASES["cross"])[1]

    def tangents(cross):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(t, t.detach().cos()) for t in tensors]
            grads = torch.autograd.grad(cross(*duals).square().sum(), duals)
            return [forward_ad.unpack_dual(grad).tangent for grad in grads]

    assert_close(tangents(ops.cross), tangents(torch.linalg.cross))
