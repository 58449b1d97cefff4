"""The differentiable functions, for JAX's arrays."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pyops._core.arguments import numpy_argument
from pyops._core.functions import Functions
from pyops._core.record import Operator, Options
from pyops.jax._bridge import Place
from pyops.jax._primitives import apply


class _JaxFunctions(Functions[jax.Array]):
    def _run(
        self,
        operator: Operator,
        arrays: Mapping[str, jax.Array | None],
        options: Options,
        backend: str | None,
        needs: tuple[str, ...],
    ) -> Mapping[str, jax.Array]:
        step = operator.forward
        title = step.title(options)
        given = {
            name: _array(title, name, array)
            for name, array in arrays.items()
            if array is not None or name not in step.optional
        }
        for name, value in options.items():
            if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
                raise TypeError(
                    f"{title}: {name} must be known while JAX traces the call, but is traced; "
                    "close over it, or name it in jit's static_argnames"
                )
        if "indices" in step.results and not jax.config.read("jax_enable_x64"):
            pixels = math.prod(given["input"].shape[-options["dims"] :])
            if pixels > 2**31:
                raise ValueError(f"{title}: planes of {pixels} pixels need jax_enable_x64")
        return apply(step, given, {**options, "place": Place.chosen(backend)}, needs)

    def _promoted(self, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, y = _array("cross", "x", x), _array("cross", "y", y)
        dtype = jnp.result_type(x, y)
        return x.astype(dtype), y.astype(dtype)

    def _moveaxis(self, array: jax.Array, source: int, destination: int) -> jax.Array:
        return jnp.moveaxis(array, source, destination)


def _array(caller: str, name: str, array: Any) -> jax.Array:
    if isinstance(array, jax.Array):
        return array
    if isinstance(array, np.ndarray):
        array = numpy_argument(caller, name, array)
        return jnp.asarray(array if array.dtype.isnative else array.astype(array.dtype.name))
    raise TypeError(f"{caller}: {name} must be a JAX or NumPy array, got {type(array).__name__}")


FUNCTIONS = _JaxFunctions()
