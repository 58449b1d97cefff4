"""warp, with a task for each chunk of the result, which works out its own positions."""

import math
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

import pyops
from pyops._backends import choose
from pyops._core.arguments import numpy_argument
from pyops._core.layout import spatial_size
from pyops._core.options import Floats, Ints, checked, integers
from pyops.dask._files import Sliceable
from pyops.dask._sampler import Points, Sampler, own_fill, position_type, refuse_splines
from pyops.dask._sources import Array, Source, places_of, sliceable

# In a chunk, unless the input's chunks are smaller. Their positions take 24 bytes each.
_MOST_POINTS = 2**21
_FAR = 2.0**52  # where a divisor of 0 sends a point


@dataclass(frozen=True)
class _Task:
    sampler: Sampler
    matrices: Array
    """A batch of them, from pixels to pixels."""

    def __call__(self, source: Source, *places: Array) -> Array:
        """Sample the chunk whose indices along each axis of the result are `places`."""
        batch, channels, *spatial = places
        if any(place.size == 0 for place in places):
            return np.empty([place.size for place in places], source.dtype)
        matrices = self.matrices[batch] if len(self.matrices) > 1 else self.matrices
        positions = np.empty((len(matrices), *map(len, spatial), len(spatial)))
        with np.errstate(all="ignore"):
            for matrix, own in zip(matrices, positions, strict=True):
                self._place(matrix, np.ix_(*spatial)[::-1], own)
            return self.sampler.sample(source, batch, channels, Points(positions))

    def _place(self, matrix: Array, pixel: tuple[Array, ...], positions: Array) -> None:
        """Round as native/ops/transform.hpp does, so that the same pixels are read."""

        def product(row: Array) -> Any:
            return sum((entry * at for entry, at in zip(row[:-1], pixel, strict=True)), row[-1])

        dims = len(pixel)
        divisor = product(matrix[dims]) if len(matrix) > dims else None
        far = self.sampler.far
        for axis in range(dims):
            at = product(matrix[axis])
            if divisor is not None:
                side = np.where(np.isnan(at), at, np.where(at < 0, -_FAR, _FAR))
                at = np.where(divisor == 0, side, at / divisor)
            if self.sampler.repeats:
                at[np.isinf(at)] = np.nan
            whole = np.rint(at.clip(-far, far, out=at))
            positions[..., axis] = whole + (at - whole).astype(self.sampler.real)


def _to_pixels(
    matrices: Array, sizes: tuple[int, ...], size: tuple[int, ...], aligned: bool
) -> None:
    """Convert matrices that see both images as running from -1 to 1, in the kernels' steps."""
    dims = len(size)
    for r in range(matrices.shape[1]):
        row, radius = matrices[:, r], (sizes[-1 - r] - aligned) / 2 if r < dims else 1
        row[:, dims] *= radius
        for b, length in enumerate(size[::-1]):
            span = (length - aligned) / 2
            row[:, b] = row[:, b] * radius / span if span else row[:, b] * 0
            row[:, dims] -= row[:, b] * ((length - 1) / 2)
    divisor = matrices[:, dims] if matrices.shape[1] > dims else np.eye(dims + 1)[dims]
    for a, length in enumerate(sizes[::-1]):
        matrices[:, a] += divisor * ((length - 1) / 2)


def _result_size(size: Ints | None, sizes: tuple[int, ...]) -> tuple[int, ...]:
    given = sizes if size is None else size if np.ndim(size) else (size,) * len(sizes)
    lengths: tuple[int, ...] = checked("warp", "size", integers, given)
    if len(lengths) != len(sizes) or min(lengths) < 1:
        raise ValueError(f"warp: size must be at least 1 on each of {len(sizes)} axes, got {size}")
    return lengths


def _batched(input: Any, names: str) -> Any:
    """Return a view (N, C, ...) of an array whose axes have these names."""
    if names.startswith("NC"):
        return input
    if isinstance(input, Sliceable):
        input = da.from_array(input, input.chunks or "auto", name=False, meta=np.ndarray)
    missing = "".join(name for name in "NC" if name not in names)
    order = [(missing + names).index(name) for name in "NCDHW" if name in missing + names]
    return input[(None,) * len(missing)].transpose(order)


def _result_chunks(chunks: Any, image: Any, shape: tuple[int, ...], names: str) -> Any:
    """`image` and `shape` are (N, C, ...), and `chunks` is for the caller's axes."""
    axes = "NC" + "DHW"[2 - len(shape) :]
    own = getattr(image, "chunksize", getattr(image, "chunks", None)) or image.shape
    side = round(_MOST_POINTS ** (1 / len(shape[2:])))
    fits = own is not image.shape and math.prod(own[2:]) <= _MOST_POINTS
    lengths = (1, max(own[1], 1), *(n if fits else side for n in own[2:]))
    chosen = dict(zip(axes, lengths, strict=True))
    if chunks is not None:
        chunks = chunks.tolist() if isinstance(chunks, np.ndarray) else chunks
        given = chunks if isinstance(chunks, tuple | list) else (chunks,) * len(axes[2:])
        if len(given) not in (len(names), len(axes[2:])):
            raise ValueError(
                f"warp: chunks must be for the axes {axes[2:]} or {names}, got {chunks}"
            )
        if any(isinstance(n, dict) or n == 0 for n in given):
            raise ValueError(f"warp: chunks must give each axis a length above 0, got {chunks}")
        chosen.update(zip(names if len(given) == len(names) else axes[2:], given, strict=True))
    return da.core.normalize_chunks(tuple(chosen.values()), shape, dtype=image.dtype)


def warp(
    input: Any,
    matrix: Any,
    size: Ints | None = None,
    mode: str = "bilinear",
    padding_mode: str = "constant",
    align_corners: bool = False,
    *,
    coords: str = "pixel",
    fill_value: Floats = 0,
    ties: str = "up",
    layout: str | None = None,
    chunks: Any = None,
    backend: str | None = None,
) -> da.Array:
    """Apply an affine or projective transform to a chunked image or volume, lazily.

    Each chunk of the result reads only the parts of `input` that it shows.

    Parameters
    ----------
    input : dask.array.Array, or any array that can be sliced
        Zarr arrays and memory maps go in as they are.
    matrix, size, mode, padding_mode, align_corners, coords, fill_value, ties, layout, backend
        As for `pyops.warp`. The backend is settled now, not when the result is computed.
    chunks : int or tuple, optional
        The result's, for its spatial axes or for all. The default is the input's, unless those
        have more than 2**21 pixels.

    Returns
    -------
    dask.array.Array
        What `pyops.warp` would return.

    Examples
    --------
    >>> import dask.array as da, pyops.dask
    >>> image = da.arange(8.0, chunks=4).reshape(2, 4)
    >>> pyops.dask.warp(image, [[-1, 0, 3], [0, 1, 0]], layout="HW").compute()
    array([[3., 2., 1., 0.],
           [7., 6., 5., 4.]])
    """
    input = sliceable("warp", "input", input)
    if any(map(math.isnan, input.shape)):
        raise ValueError(f"warp: shapes must be known (see compute_chunk_sizes), got {input.shape}")
    refuse_splines("warp", mode)
    backend = choose("warp", backend)
    options = (mode, padding_mode, align_corners)

    # A call for one pixel reports bad shapes, options and types now, not when the graph runs.
    blank = np.broadcast_to(np.zeros((), np.dtype(input.dtype).newbyteorder("=")), input.shape)
    named = {"coords": coords, "fill_value": fill_value, "ties": ties, "layout": layout}
    meta = pyops.warp(blank, matrix, 1, *options, **named, backend="cpu")  # type: ignore[arg-type]

    sizes = spatial_size(input.shape, layout)
    size = _result_size(size, sizes)
    names = layout or "NC" + "DHW"[-len(sizes) :]
    image = _batched(input, names)
    matrices = numpy_argument("warp", "matrix", matrix).astype(np.float64)
    matrices = matrices if matrices.ndim == 3 else matrices[None]
    if coords == "normalized":
        with np.errstate(all="ignore"):
            _to_pixels(matrices, sizes, size, bool(align_corners))
    real = position_type(image.shape, [meta.dtype], size)
    sampler = Sampler(*options, own_fill(fill_value), ties, backend, real)

    shape = (len(matrices) if image.shape[0] == 1 else image.shape[0], image.shape[1], *size)
    axes = "NC" + "DHW"[-len(size) :]
    result: da.Array = da.blockwise(
        _Task(sampler, matrices),
        axes,
        *(Source.of("warp", image).as_dependency(), None),
        *places_of(axes, _result_chunks(chunks, image, shape, names)),
        align_arrays=False,
        token="warp",
        meta=np.empty((0,) * len(shape), meta.dtype),
    )
    if names == axes:
        return result
    result = result[tuple(slice(None) if axis in names else 0 for axis in axes)]
    kept = [axis for axis in axes if axis in names]
    ordered: da.Array = result.transpose([kept.index(name) for name in names])
    return ordered
