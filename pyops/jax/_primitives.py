"""Two primitives give every pass to JAX's transforms, from its record.

`pyops` runs a pass. Its tangent is `pyops_linear`, which takes the arrays that the derivative
saves, and the tangents, named as `input'`. Reverse mode never runs that, but transposes it into the
record's vector-Jacobian product, so a gradient is the fused backward pass. Forward mode does run
it, as `Pass.tangent`. Both come to more calls of `pyops`, which is how the transforms compose.
"""

import math
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.dtypes import canonicalize_dtype
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pyops._core.batching import TANGENT, fold
from pyops._core.record import Apply, Arrays, Derivative, Made, Options, Pass
from pyops._ops.max_unpool import MAX_UNPOOL
from pyops.jax._bridge import Call, lower

_PASS, _LINEAR = Primitive("pyops"), Primitive("pyops_linear")


def apply(step: Pass, arrays: Arrays, options: Options, needs: Collection[str]) -> Arrays:
    """Run a pass, differentiably."""
    given = {name: arrays[name] for name in step.arguments if arrays.get(name) is not None}
    call = Call.of(step, given, options, needs)
    call.results(given)  # An error should speak of one example, before `vmap` merges them.
    return _bind(_PASS, call, given)


def _bind(primitive: Primitive, call: Call, arrays: Arrays) -> dict[str, Any]:
    types = [jax.typeof(array) for array in arrays.values()]
    varying = frozenset().union(*[aval.manual_axis_type.varying for aval in types])
    operands = [_placed(*pair, varying) for pair in zip(arrays.values(), types, strict=True)]
    return dict(zip(call.needs, primitive.bind(*operands, call=call), strict=True))


def _placed(array: Any, aval: Any, varying: frozenset[Any]) -> Any:
    """Give each device a whole operand, by steps that JAX can transpose.

    An array that is sharded by its type is gathered. Under `shard_map`, one that the devices share
    becomes each one's own, and JAX then sums its gradients.
    """
    if any(aval.sharding.spec.partitions):
        array = jax.reshard(array, jax.NamedSharding(aval.sharding.mesh, jax.P()))
    shared = tuple(varying - aval.manual_axis_type.varying)
    return jax.lax.pcast(array, shared, to="varying") if shared else array


def _arguments(call: Call, operands: Sequence[Any]) -> dict[str, Any]:
    """Name the pass's arguments. For one that was not saved, its tangent stands in."""
    named = dict(zip(call.names, operands, strict=True))
    found = {name: named.get(name, named.get(name + TANGENT)) for name in call.step.arguments}
    return {name: array for name, array in found.items() if array is not None}


def _types(*operands: Any, call: Call) -> list[Any]:
    mesh, axes = operands[0].sharding.mesh, operands[0].manual_axis_type
    placed: Any = {"sharding": jax.NamedSharding(mesh, jax.P()), "manual_axis_type": axes}
    return [
        jax.core.ShapedArray(shape, canonicalize_dtype(dtype), **placed)
        for shape, dtype in call.results(_arguments(call, operands)).values()
    ]


@lru_cache(maxsize=1024)
def _compiled(primitive: Primitive, call: Call) -> Callable[..., Any]:
    return jax.jit(partial(primitive.bind, call=call))


def _run_eagerly(primitive: Primitive, *operands: Any, call: Call) -> Any:
    with jax.disable_jit(False):
        results = _compiled(primitive, call)(*operands)
    # An emulated card may go when its block ends.
    return jax.block_until_ready(results) if call.place.backend == "xpu" else results


def _map(primitive: Primitive, operands: Sequence[Any], axes: Sequence[Any], *, call: Call) -> Any:
    arrays, examples, mapped = {}, [], []
    for name, array, axis in zip(call.names, operands, axes, strict=True):
        arrays[name] = array if axis is None else jnp.moveaxis(array, axis, 0)
        examples.append(jax.ShapeDtypeStruct(arrays[name].shape[axis is not None :], array.dtype))
        mapped += [] if axis is None else [name]
    results = call.results(_arguments(call, examples))

    def run(merged: Arrays, options: Options) -> Arrays:
        return _bind(primitive, Call.of(call.step, merged, options, call.needs), merged)

    rule = call.step.operator.batching
    assert rule
    shapes = {name: result.shape for name, result in results.items()}
    found = fold(jnp, rule, run, arrays, mapped, shapes, call.options)
    return [found[name] for name in call.needs], [0] * len(call.needs)


# ---- Derivatives ----


def _unpooling_second(apply: Apply, made: Made, upstream: Arrays) -> Arrays:
    """A gather's derivative sums over duplicates, where unpooling would keep one."""
    shape, dims, values = made.shapes["grad_output"], made.options["dims"], upstream["input"]
    planes, pixels = math.prod(shape[:-dims]), math.prod(shape[-dims:])
    rows = planes, math.prod(values.shape[-dims:])
    places = jnp.arange(planes)[:, None], made.saved["indices"].reshape(rows)
    zeros = jnp.zeros((planes, pixels), values.dtype)
    summed = zeros.at[places].add(values.reshape(rows), mode="drop", wrap_negative_indices=False)
    return {"grad_output": summed.reshape(shape)}


def _derivative(step: Pass) -> Derivative | None:
    if step is MAX_UNPOOL.backward:
        return Derivative(("indices",), _unpooling_second)
    return step.operator.second if step.suffix else step.operator.first


def _is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _moves(tangent: Any) -> bool:
    return type(tangent) is not ad.Zero and _is_inexact(tangent)


def _zero(array: Any) -> Any:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def _linearize(operands: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> Any:
    step, arguments = call.step, dict(zip(call.names, operands, strict=True))
    derivative = _derivative(step)
    saves = derivative.saves if derivative else step.arguments
    kept = [name for name in saves if name not in step.arguments]  # such as a pooling's indices
    results = _bind(_PASS, Call.of(step, arguments, call.options, (*call.needs, *kept)), arguments)

    known = results | arguments
    saved = {name: known[name] for name in saves if name in arguments or name in kept}
    moved = {n + TANGENT: t for n, t in zip(call.names, tangents, strict=True) if _moves(t)}
    needs = tuple(name for name in call.needs if _is_inexact(results[name]))
    linear = call._replace(names=(*saved, *moved), needs=needs)
    found = _bind(_LINEAR, linear, saved | moved) if moved and needs else {}
    outputs = [results[name] for name in call.needs]
    return outputs, [found[name] if name in found else _zero(results[name]) for name in call.needs]


def _push_forward(*operands: Any, call: Call) -> list[Any]:
    named, arguments = dict(zip(call.names, operands, strict=True)), _arguments(call, operands)
    types = zip(call.needs, _types(*map(jax.typeof, operands), call=call), strict=True)
    zeros = {name: jnp.zeros(aval.shape, aval.dtype) for name, aval in types}
    saved = dict.fromkeys(call.step.arguments) | ({} if call.step.suffix else zeros)
    shapes = {name: array.shape for name, array in arguments.items()}
    tangents = {name: named[name + TANGENT] for name in arguments if name + TANGENT in named}
    made = Made(saved | named | arguments, shapes, call.options, call.needs)
    found = call.step.tangent(apply, made, tangents)
    return [found.get(name, zero) for name, zero in zeros.items()]


def _linearize_again(operands: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> Any:
    moving = [index for index, tangent in enumerate(tangents) if _moves(tangent)]

    def function(*values: Any) -> list[Any]:
        replaced = dict(zip(moving, values, strict=True))
        return _push_forward(*[replaced.get(*pair) for pair in enumerate(operands)], call=call)

    return jax.jvp(function, [operands[i] for i in moving], [tangents[i] for i in moving])


def _pull_back(cotangents: Sequence[Any], *operands: Any, call: Call) -> list[Any]:
    """JAX's cotangent of a complex number is the conjugate of the gradient that passes have."""
    step, derivative = call.step, _derivative(call.step)
    if derivative is None:
        title = step.operator.forward.title(call.options)
        raise NotImplementedError(f"{title}: second derivatives are not supported")
    unknown = [*map(ad.is_undefined_primal, operands)]
    arrays = [a.aval if is_unknown else a for a, is_unknown in zip(operands, unknown, strict=True)]
    wanted = [
        name.removesuffix(TANGENT) if is_unknown else None
        for name, is_unknown in zip(call.names, unknown, strict=True)
    ]
    named = dict(zip(call.names, operands, strict=True))
    made = Made(
        {name: named.get(name) for name in derivative.saves},
        {name: array.shape for name, array in _arguments(call, arrays).items()},
        call.options,
        [name for name in wanted if name],
    )
    upstream = {n: jnp.conj(c) for n, c in zip(call.needs, cotangents, strict=True) if _moves(c)}
    found = derivative.rule(apply, made, upstream) if upstream else {}
    return [jnp.conj(found[name]) if name and name in found else None for name in wanted]


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> list[Any]:
    """For `jax.linear_transpose` of a pass itself: the derivative is the same at every value."""
    known = []
    for name, operand in zip(call.names, operands, strict=True):
        if ad.is_undefined_primal(operand):
            if name not in call.step.linear:
                title = call.step.title(call.options)
                raise NotImplementedError(f"{title}: cannot be transposed in {name}; use jax.vjp")
            operand = ad.zeros_like_aval(operand.aval)
        known.append(operand)
    linear = call._replace(names=(*call.names, *[name + TANGENT for name in call.names]))
    return _pull_back(cotangents, *known, *operands, call=linear)[len(known) :]


for _primitive in (_PASS, _LINEAR):
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(_types)
    _primitive.def_impl(partial(_run_eagerly, _primitive))
    batching.primitive_batchers[_primitive] = partial(_map, _primitive)
mlir.register_lowering(_PASS, lower)
mlir.register_lowering(_LINEAR, mlir.lower_fun(_push_forward, multiple_results=True))
ad.primitive_jvps[_PASS], ad.primitive_transposes[_PASS] = _linearize, _transpose
ad.primitive_jvps[_LINEAR], ad.primitive_transposes[_LINEAR] = _linearize_again, _pull_back
