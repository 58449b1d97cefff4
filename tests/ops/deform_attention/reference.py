"""deform_attention and its gradients, in float64 NumPy."""

import numpy as np

from tests.support.reference import weighted, widen


def point_levels(shapes, locations, points):
    """Return each point's level as its (width, height), and that level's first pixel."""
    sizes = np.array(shapes, int).reshape(-1, 2)[:, ::-1]
    counts = locations.shape[4] if points is None else np.array(points, int)
    pixels = sizes.prod(1)
    return np.repeat(sizes, counts, axis=0), np.repeat(np.cumsum(pixels) - pixels, counts)


def pixel_positions(shapes, locations, points, mode):
    """Return (N, Q, M, K, 2) positions, whose floor is a point's first tap."""
    sizes, _ = point_levels(shapes, locations, points)
    pairs = widen(locations).reshape(*locations.shape[:3], len(sizes), 2)
    return pairs * sizes + (0.5 if mode == "discrete" else -0.5)


def _taps(shapes, locations, points, mode):
    """Yield each tap's place in the value, whether it is inside, its share and its slopes."""
    sizes, first = point_levels(shapes, locations, points)
    position = pixel_positions(shapes, locations, points, mode)
    defined = ~np.isnan(position).any(-1)
    position = np.clip(np.nan_to_num(position), -2, sizes + 1)
    image, _, head, _ = np.indices(defined.shape, sparse=True)

    def place(pixel):
        x, y = np.moveaxis(np.clip(pixel, 0, sizes - 1).astype(int), -1, 0)
        return image, first + y * sizes[:, 0] + x, head

    if mode == "discrete":
        yield place(np.trunc(position)), defined, np.ones(defined.shape), np.zeros(position.shape)
        return
    for corner in np.array([(0, 0), (1, 0), (0, 1), (1, 1)]):
        pixel = np.floor(position) + corner
        nearness = 1 - np.abs(position - pixel)
        inside = defined & ((pixel >= 0) & (pixel < sizes)).all(-1)
        slopes = (2 * corner - 1) * sizes * nearness[..., ::-1]
        yield place(pixel), inside, nearness.prod(-1), slopes


def _weights(weights, softmax):
    flat = widen(weights).reshape(*weights.shape[:3], np.prod(weights.shape[3:]))
    if not softmax:
        return flat
    powers = np.exp(flat - flat.max(-1, keepdims=True, initial=-np.inf))
    return powers / powers.sum(-1, keepdims=True)


def _nan_where_undefined(shapes, locations, points, mode):
    return np.where(np.isnan(pixel_positions(shapes, locations, points, mode)).any(-1), np.nan, 0)


@np.errstate(invalid="ignore")
def deform_attention(
    value, shapes, locations, weights, points=None, mode="bilinear", softmax=False
):
    value, sampler = widen(value), (shapes, locations, points, mode)
    samples = _nan_where_undefined(*sampler)[..., None]
    for place, inside, share, _ in _taps(*sampler):
        samples = samples + weighted((share * inside)[..., None], value[place])
    heads = (samples * _weights(weights, softmax)[..., None]).sum(3)
    return heads.reshape(*heads.shape[:2], value.shape[2] * value.shape[3])


@np.errstate(invalid="ignore")
def deform_attention_backward(
    grad_output, value, shapes, locations, weights, points=None, mode="bilinear", softmax=False
):
    value, sampler = widen(value), (shapes, locations, points, mode)
    upstream = widen(grad_output).reshape(*locations.shape[:3], 1, value.shape[3])
    factors = _weights(weights, softmax)
    grad_value, grad_weights = np.zeros(value.shape), _nan_where_undefined(*sampler)
    slope = np.stack([grad_weights] * 2, -1)
    for place, inside, share, slopes in _taps(*sampler):
        terms = weighted((share * inside)[..., None], factors[..., None] * upstream)
        np.add.at(grad_value, place, terms)
        product = (upstream * value[place]).sum(-1)
        grad_weights = grad_weights + weighted(share * inside, product)
        slope = slope + weighted(slopes * inside[..., None], product[..., None])
    if softmax:
        grad_weights = factors * (grad_weights - (factors * grad_weights).sum(-1, keepdims=True))
    slope = np.zeros(slope.shape) if mode == "discrete" else slope * factors[..., None]
    return {
        "value": grad_value,
        "locations": slope.reshape(locations.shape),
        "weights": grad_weights.reshape(weights.shape),
    }
