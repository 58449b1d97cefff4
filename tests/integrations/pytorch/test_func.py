"""pyops.torch's functions under torch.func."""

import pytest

from tests.integrations.cases import CASES, on_each_case, on_each_function, ways_to_map

from .support import Draw, Spy, assert_close, bind, on_each_device, ops, pass_of, torch

func, tree_map = torch.func, torch.utils._pytree.tree_map
# PyTorch warns where it loops over the examples.
pytestmark = pytest.mark.filterwarnings("error:There is a performance drop.*pyops")
EXAMPLES = 3


def examples_of(case, device="cpu"):
    """Return the function, and each argument's examples, stacked."""
    draw = Draw(device)
    drawn = [case.draw(draw) for _ in range(EXAMPLES)]
    return case.on(ops, {name: torch.stack([d[name] for d in drawn]).detach() for name in drawn[0]})


def looped(function, stacks, flags):
    results = [
        function(*[stack[index * flag] for stack, flag in zip(stacks, flags, strict=True)])
        for index in range(EXAMPLES)
    ]
    return tree_map(lambda *each: torch.stack(each), *results)


def mapped(function, stacks, flags):
    """Map over the last axis, where the rule would not find it by luck."""
    given = [s.movedim(0, -1) if flag else s[0] for s, flag in zip(stacks, flags, strict=True)]
    return func.vmap(function, tuple(-1 if flag else None for flag in flags))(*given)


def floating(tensors):
    return tuple(index for index, tensor in enumerate(tensors) if tensor.is_floating_point())


def loss_of(call):
    return lambda *tensors: call(*tensors).sin().sum()


@on_each_device
@on_each_case
def test_vmap_gives_each_examples_values_and_gradients(case, device):
    call, stacks = examples_of(case, device)
    functions = [call, func.grad(loss_of(call), floating(stacks))]
    functions += [func.grad(loss_of(call), index) for index in floating(stacks)]
    for flags in ways_to_map(len(stacks)):
        for function in functions:
            assert_close(mapped(function, stacks, flags), looped(function, stacks, flags))


@on_each_case
def test_the_gradient_of_vmap_sums_over_the_examples(case):
    call, stacks = examples_of(case)
    for flags in ways_to_map(len(stacks)):
        actual, expected = (
            func.grad(lambda *s: way(call, s, flags).sin().sum(), floating(stacks))(*stacks)  # noqa: B023
            for way in (mapped, looped)
        )
        assert_close(actual, expected)


@on_each_case
def test_vmap_over_no_examples(case):
    call, stacks = examples_of(case)
    at = floating(stacks)
    for flags in ways_to_map(len(stacks)):
        none = [stack[:0] if flag else stack for stack, flag in zip(stacks, flags, strict=True)]
        for function in call, func.grad(loss_of(call), at):
            expected = tree_map(lambda each: each[:0], mapped(function, stacks, flags))
            assert_close(mapped(function, none, flags), expected)
        grads = func.grad(lambda *s: mapped(call, s, flags).sum(), at)(*none)  # noqa: B023
        assert_close(grads, tuple(torch.zeros_like(none[index]) for index in at))


@on_each_case
def test_nested_vmap(case):
    call, (firsts, *others) = examples_of(case)
    function = func.grad_and_value(loss_of(call), floating((firsts, *others)))
    inner = (False, *[True] * len(others)) if others else (True,)
    firsts = firsts if others else torch.stack([firsts, -firsts, 2 * firsts])

    def nested(way):
        def over_the_others(first):
            return way(function, (first[None] if others else first, *others), inner)

        return way(over_the_others, (firsts,), (True,))

    assert_close(nested(mapped), nested(looped))


@on_each_function
def test_vmap_makes_one_call_of_each_pass(case, monkeypatch):
    call, stacks = examples_of(case)
    name = pass_of(case.function)
    spy = Spy(monkeypatch, name, f"{name}_backward")
    for flags in ways_to_map(len(stacks)):
        spy.calls.clear()
        mapped(func.grad(loss_of(call), floating(stacks)), stacks, flags)
        # The gradients of a cross product are two more of them.
        assert len(spy.calls) == (3 if name == "cross" else 2)


@pytest.mark.parametrize(
    ("name", "mapped_at", "held_at"),
    [("sample", 1, 0), ("sample_shared_image", 1, 0), ("sample", 0, 1), ("attend", 1, 0)],
)
def test_vmap_does_not_repeat_what_the_examples_share(name, mapped_at, held_at):
    call, stacks = examples_of(CASES[name])
    flags, shapes = [index == mapped_at for index in range(len(stacks))], []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "pyops":
                shapes.append(args[held_at + operator.__name__.count("backward")].shape)
            return operator(*args, **(kwargs or {}))

    with Recorder():
        mapped(func.grad(loss_of(call), mapped_at), stacks, flags)
    assert shapes == [stacks[held_at][0].shape] * 2


def test_vmap_of_pooling_with_indices():
    images = Draw().uniform(EXAMPLES, 2, 4, 6).detach()

    def pool(image):
        return ops.max_pool2d(image, 2, return_indices=True)

    assert_close(func.vmap(pool)(images), pool(images))


@on_each_function
def test_jacrev(case):
    call, tensors = bind(case)
    first, *others = tensors
    expected = torch.autograd.functional.jacobian(lambda x: call(x, *others), first)
    assert_close(func.jacrev(call)(*tensors), expected)


@on_each_device
@on_each_case
def test_jacfwd_and_hessian(case, device):
    call, tensors = bind(case, device)
    at, loss = floating(tensors), loss_of(call)
    if case.is_deformable:
        with pytest.raises(NotImplementedError, match="forward-mode derivatives are not supported"):
            func.jacfwd(call, at)(*tensors)
        with pytest.raises(NotImplementedError, match="second derivatives are not supported"):
            func.jacrev(func.grad(loss))(*tensors)
        return
    assert_close(func.jacfwd(call, at)(*tensors), func.jacrev(call, at)(*tensors))
    hessian = func.hessian(loss, at)(*tensors)
    assert_close(func.jacrev(func.grad(loss, at), at)(*tensors), hessian)
    assert_close(func.jacrev(func.jacfwd(loss, at), at)(*tensors), hessian)

    directions = [tensors[index].detach().cos() for index in at]

    def gradient(step):
        moved = [t + step * t.cos() if t.is_floating_point() else t for t in tensors]
        return func.grad(loss, at)(*moved)

    for row, ahead, behind in zip(hessian, gradient(1e-7), gradient(-1e-7), strict=True):
        product = sum(torch.tensordot(h, d, d.ndim) for h, d in zip(row, directions, strict=True))
        assert_close(product, (ahead - behind) / 2e-7, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_vmap(dynamic):
    call, stacks = examples_of(CASES["sample_shared_image"])
    function = func.vmap(func.grad(loss_of(call), (0, 1)))
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_close(compiled(*stacks), function(*stacks))


def test_an_error_under_vmap_speaks_of_one_example():
    with pytest.raises(ValueError, match=r"grid_sample: grid .*\(3, 4, 4, 2\)"):
        func.vmap(ops.grid_sample)(torch.ones(5, 2, 1, 4, 4), torch.ones(5, 3, 4, 4, 2))
