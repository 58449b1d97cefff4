"""pyops.jax's functions under jit, grad, jvp, vmap and shard_map."""

import numpy as np
import pytest

from tests.integrations.cases import (
    CASES,
    DrawArrays,
    assert_gradients,
    on_each_case,
    on_each_function,
    upstream_like,
    ways_to_map,
)
from tests.support.backends import peer
from tests.support.processes import run_silently

from .support import assert_close, bind, floating, jax, jnp, loss_of, of_floats, ops, passes_of

check_grads = peer("jax.test_util").check_grads
# Compiling takes too long for every case. So: one of each function, and the other rules.
KINDS = {case.function: name for name, case in reversed(CASES.items())}.values()
KINDS = [*KINDS, "sample_spline", "sample_shared_image", "warp_spline", "prefilter_axes"]
on_each_kind = pytest.mark.parametrize("case", [CASES[name] for name in KINDS], ids=KINDS)


@on_each_case
def test_values_and_gradients(case, device):
    arrays = case.draw(DrawArrays())
    expected, (call, floats) = case.expected(arrays), of_floats(*case.on(ops, arrays))

    @jax.jit
    def both(*floats):
        result, pull_back = jax.vjp(call, *floats)
        return result, pull_back(upstream_like(expected))

    result, grads = both(*floats)
    assert result.devices() == {device}
    assert_close(result, expected)
    assert_gradients(case, arrays, dict(zip(arrays, map(np.asarray, grads), strict=False)))


@on_each_kind
def test_check_grads(case, device):
    call, floats = of_floats(*bind(case))
    order = 1 if case.is_deformable else 2
    check_grads(jax.jit(call), floats, order, modes=["rev"], eps=1e-6)
    if not case.is_deformable:
        check_grads(jax.jit(call), floats, 1, modes=["fwd"], eps=1e-6)


@on_each_function
def test_hessians_agree_or_raise(case):
    call, floats = of_floats(*bind(case))
    at, loss = floating(floats), loss_of(call)
    if case.is_deformable:
        with pytest.raises(NotImplementedError, match="forward-mode derivatives are not supported"):
            jax.jvp(call, floats, floats)
        with pytest.raises(NotImplementedError, match="second derivatives are not supported"):
            jax.jit(jax.jacrev(jax.grad(loss)))(*floats)
        return

    @jax.jit
    def hessians(*floats):
        orders = (jax.jacfwd, jax.jacrev), (jax.jacrev, jax.jacrev), (jax.jacrev, jax.jacfwd)
        return [outer(inner(loss, at), at)(*floats) for outer, inner in orders]

    first, *others = hessians(*floats)
    assert_close(others, [first, first])


def test_complex_cross_follows_jaxs_convention():
    x, y, upstream = DrawArrays().uniform(3, 4, 3, 2) @ [1, 1j]

    def derivatives(cross):
        def pull_back(x, y):
            return jax.vjp(cross, x, y[0])[1](upstream)

        first, again = jax.vjp(pull_back, x, y)
        return first, again(first), jax.jvp(pull_back, (x, y), (y, x))[1]

    assert_close(*[jax.jit(derivatives, static_argnums=0)(f) for f in (ops.cross, jnp.cross)])


def test_second_derivative_of_unpooling_sums_duplicates_and_skips_bad_indices():
    def unpool(x):
        return ops.max_unpool2d(x, np.array([[[1, 1, -1]]]), 1, check_indices=False)

    ones = np.ones((1, 1, 3))
    second = jax.grad(lambda upstream: jax.vjp(unpool, ones)[1](upstream)[0].sum())(ones)
    assert second.ravel().tolist() == [0, 2, 0]


@on_each_function
def test_a_gradient_is_one_backward_pass(case):
    call, floats = of_floats(*bind(case))
    forward, backward = passes_of(jax.grad(loss_of(call), floating(floats)), *floats)
    assert backward == f"{forward}_backward"


def test_linear_transpose():
    call, (image,) = bind(CASES["resize"])
    upstream = upstream_like(call(image))
    assert_close(jax.linear_transpose(call, image)(upstream), jax.vjp(call, image)[1](upstream))
    call, (image, grid) = bind(CASES["sample"])
    with pytest.raises(NotImplementedError, match="cannot be transposed in grid"):
        jax.linear_transpose(lambda grid: call(image, grid), grid)(call(image, grid))


@pytest.mark.parametrize("name", ["deform", "pool", "warp"])
def test_gradients_pass_through_control_flow_and_checkpoints(name):
    call, arrays = bind(CASES[name])
    loss = loss_of(call)

    def scanned(*arrays):
        def step(total, on):
            return total + jax.lax.cond(on, jax.checkpoint(loss), lambda *_: 0.0, *arrays), None

        return jax.lax.scan(step, 0.0, np.array([False, True]))[0]

    assert_close(*[jax.jit(jax.grad(f, floating(arrays)))(*arrays) for f in (scanned, loss)])


def examples_of(case):
    drawn = [bind(case, seed=seed) for seed in range(3)]
    return drawn[0][0], [np.stack(each) for each in zip(*[d[1] for d in drawn], strict=True)]


@on_each_kind
def test_vmap_gives_each_examples_values_and_gradients(case, device):
    call, stacks = examples_of(case)
    one = jax.jit(jax.value_and_grad(loss_of(call), floating(stacks)))
    ways = ways_to_map(len(stacks))

    @jax.jit
    def mapped(*stacks):
        def by(flags):
            pairs = zip(stacks, flags, strict=True)
            given = [jnp.moveaxis(stack, 0, -1) if flag else stack[0] for stack, flag in pairs]
            return jax.vmap(one, [-1 if flag else None for flag in flags])(*given)

        return [by(flags) for flags in ways]

    for flags, actual in zip(ways, mapped(*stacks), strict=True):
        each = [
            one(*[s[i * flag] for s, flag in zip(stacks, flags, strict=True)]) for i in range(3)
        ]
        assert_close(actual, jax.tree.map(lambda *values: np.stack(values), *each))


@on_each_function
def test_nested_vmap_is_one_call(case):
    call, (firsts, *others) = examples_of(case)
    firsts = firsts if others else np.stack([firsts, -firsts])
    inner = jax.vmap(call, (None if others else 0, *[0] * len(others)))
    nested = jax.vmap(lambda first: inner(first, *others))
    assert len(passes_of(nested, firsts)) == 1
    assert_close(
        nested(firsts)[1, 2], call(firsts[1] if others else firsts[1, 2], *[o[2] for o in others])
    )


def test_vmap_over_no_examples():
    call, (image, offset, weight, *others) = bind(CASES["deform"])
    result = jax.vmap(lambda w: call(image, offset, w, *others))(np.zeros((0, *weight.shape)))
    assert result.shape == (0, 2, 2, 2, 2)


def shard_over_two_devices():
    jax.config.update("jax_num_cpu_devices", 2)
    call, (images, matrix) = bind(CASES["warp_frames"], dtype="float32")
    mesh, spec = jax.sharding.Mesh(jax.devices("cpu"), "batch"), jax.sharding.PartitionSpec
    sharded = jax.shard_map(
        call, mesh=mesh, in_specs=(spec("batch"), spec()), out_specs=spec("batch")
    )
    actual, expected = (
        jax.jit(jax.grad(loss_of(f), (0, 1)))(images, matrix) for f in (sharded, call)
    )
    assert_close(actual, expected, 1e-5)

    with jax.set_mesh(jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Explicit,))):
        images = jax.device_put(images, spec("batch"))
        assert_close(jax.jit(jax.grad(loss_of(call), (0, 1)))(images, matrix), expected, 1e-5)


def test_sharded_images_with_a_shared_matrix():
    run_silently(shard_over_two_devices, JAX_PLATFORMS="cpu")
