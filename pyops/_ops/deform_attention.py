"""Multi-scale deformable attention."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from pyops._arrays.view import Array, Shape
from pyops._core.batching import Batching, Fold
from pyops._core.call import Needs, gradients, single
from pyops._core.record import Operator
from pyops._to_device import to_device

Shapes: TypeAlias = Sequence[Sequence[int]] | Array


class DeformAttentionGrads(NamedTuple):
    """The gradients of `deform_attention`. One that was not asked for is None."""

    value: Array
    locations: Array
    weights: Array


def _shape(value: Shape, locations: Shape, **_: Any) -> Shape:
    return (value[0], locations[1], value[2] * value[3])


DEFORM_ATTENTION = Operator(
    "deform_attention",
    _shape,
    batching=Batching((Fold(), Fold({"locations": 1, "weights": 1, "output": 1}))),
    floating=True,
)


def flat_shapes(caller: str, shapes: Any) -> tuple[Any, ...]:
    """Return the pass's option `shapes`: H0, W0, H1, W1 and so on. An array is read back."""
    if hasattr(shapes, "tolist"):
        shapes = shapes.tolist()
    elif hasattr(shapes, "__dlpack__"):
        shapes = to_device(shapes, "cpu").numpy().tolist()
    try:
        return tuple([size for height, width in shapes for size in (height, width)])
    except (TypeError, ValueError):
        raise ValueError(f"{caller}: shapes must be pairs (H, W), got {shapes!r}") from None


def deform_attention(
    value: Array,
    shapes: Shapes,
    locations: Array,
    weights: Array,
    *,
    points: Sequence[int] | None = None,
    mode: str = "bilinear",
    softmax: bool = False,
    out: Array = None,
    backend: str | None = None,
) -> Array:
    """Sum weighted samples of a feature pyramid, for each head of each query.

    Parameters
    ----------
    value : array_like, (N, S, M, D)
        Floating. M heads of D channels, for the pixels of L levels laid end to end, each in
        row-major order.
    shapes : sequence or integer array, (L, 2)
        The height and width of each level. An array on a device is read back, which waits for it.
    locations : array_like, (N, Q, M, L, P, 2)
        Floating. x and then y, from 0 to 1 across the level's outer edges.
    weights : array_like, (N, Q, M, L, P)
        Floating.
    points : sequence of int, optional
        A count of points for each level. `locations` is then (N, Q, M, K, 2) and `weights`
        (N, Q, M, K), where K is the sum of the counts.
    mode : {"bilinear", "discrete"}
        Interpolate, with zeros outside a level, or take the pixel ``trunc(location * size + 0.5)``,
        clipped to the level.
    softmax : bool
        Take `weights` as logits, and normalise them over each head's points of all levels.
    out : array, optional
        Receives the result.
    backend : str, optional
        Overrides `get_backend`.

    Returns
    -------
    array, (N, Q, M * D)
        With the dtype of `value`.

    Examples
    --------
    >>> value = np.array([1.0, 2.0, 4.0, 8.0]).reshape(1, 4, 1, 1)
    >>> locations = np.array([[0.5, 0.5], [0.0, 0.5]]).reshape(1, 2, 1, 1, 1, 2)
    >>> pyops.deform_attention(value, [(1, 4)], locations, np.ones((1, 2, 1, 1, 1))).ravel()
    array([3. , 0.5])
    """
    options = {
        "shapes": flat_shapes("deform_attention", shapes),
        "points": points,
        "mode": mode,
        "softmax": softmax,
    }
    return single(DEFORM_ATTENTION.forward, (value, locations, weights), options, out, backend)


def deform_attention_backward(
    grad_output: Array,
    value: Array,
    shapes: Shapes,
    locations: Array,
    weights: Array,
    *,
    points: Sequence[int] | None = None,
    mode: str = "bilinear",
    softmax: bool = False,
    needs: Needs = None,
    deterministic: bool = False,
    out: Mapping[str, Array] | None = None,
    backend: str | None = None,
) -> DeformAttentionGrads:
    """Compute the gradients of `deform_attention`.

    Parameters
    ----------
    grad_output : array_like, (N, Q, M * D)
        The gradient of the result.
    value, shapes, locations, weights, points, mode, softmax, backend
        As in `deform_attention`.
    needs : str or collection of str, optional
        The wanted ones of ``"value"``, ``"locations"`` and ``"weights"``. The default is all.
    deterministic : bool
        Give the same bits on every run on ``cuda`` too.
    out : mapping, optional
        Arrays that receive gradients, by name.

    Returns
    -------
    DeformAttentionGrads
        Each with its argument's shape and dtype. Under ``"discrete"``, that of the locations is 0.

    Examples
    --------
    >>> value = np.array([1.0, 2.0, 4.0, 8.0]).reshape(1, 4, 1, 1)
    >>> locations, weights = np.full((1, 1, 1, 1, 1, 2), 0.5), np.ones((1, 1, 1, 1, 1))
    >>> grads = pyops.deform_attention_backward([[[1]]], value, [(1, 4)], locations, weights)
    >>> grads.value.ravel(), grads.weights.ravel()
    (array([0. , 0.5, 0.5, 0. ]), array([3.]))
    """
    options = {
        "shapes": flat_shapes("deform_attention_backward", shapes),
        "points": points,
        "mode": mode,
        "softmax": softmax,
        "deterministic": deterministic,
    }
    grads = gradients(
        DEFORM_ATTENTION, (grad_output, value, locations, weights), options, needs, out, backend
    )
    return DeformAttentionGrads(*grads)
