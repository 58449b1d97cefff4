"""deform_attention: values worked out by hand, precision, and refusals."""

import numpy as np
import pytest

import pyops
from tests.support.backends import peer
from tests.support.checks import assert_values, refused

from . import reference
from .cases import ENCODER, MODES, PYRAMID

NAN, INF = np.nan, np.inf


def on_a_row(pixels, xs, weights=1.0):
    """Return the arguments for one level of one row, and a query with one point at each x."""
    value = np.float32(pixels).reshape(1, -1, 1, 1)
    locations = np.float32([(x, 0.5) for x in xs]).reshape(1, -1, 1, 1, 1, 2)
    return value, [(1, len(pixels))], locations, np.full(locations.shape[:-1], weights, np.float32)


def gradients(arguments, upstream=1.0, **options):
    grad_output = np.full((1, arguments[2].shape[1], 1), upstream, np.float32)
    return pyops.deform_attention_backward(grad_output, *arguments, **options)


@pytest.mark.usefixtures("backend")
class TestValues:
    def test_locations_run_across_the_outer_edges(self):
        result = pyops.deform_attention(*on_a_row([1, 2, 4, 8], [0.5, 0, 1, 0.125, -0.125]))
        assert_values(result, [3, 0.5, 4, 1, 0])

    def test_discrete_truncates_and_clips(self):
        arguments = on_a_row([1, 2, 4, 8], [0.4, 0.375, 0.37, -5, 5, INF, -INF])
        assert_values(pyops.deform_attention(*arguments, mode="discrete"), [4, 4, 2, 1, 8, 8, 1])
        grads = gradients(arguments, mode="discrete")
        assert_values(grads.value, [2, 1, 2, 2])
        assert not grads.locations.any()

    def test_slopes_are_by_the_location(self):
        grads = gradients(on_a_row([1, 2, 4, 8], [0.5], weights=0.5))
        assert_values(grads.locations[..., 0], [0.5 * 2 * 4])
        assert_values(grads.weights, [3])

    def test_softmax_spans_the_levels(self):
        value = np.float32([1, 3]).reshape(1, 2, 1, 1)
        locations = np.full((1, 4, 1, 2, 1, 2), 0.5, np.float32)
        logits = np.float32([[0, 0], [1e4, 1e4], [-INF, -1e30], [-INF, -INF]]).reshape(
            1, 4, 1, 2, 1
        )
        result = pyops.deform_attention(value, [(1, 1)] * 2, locations, logits, softmax=True)
        assert_values(result, [2, 2, 3, NAN])

    @pytest.mark.parametrize("hole", [NAN, INF])
    def test_a_tap_of_weight_zero_adds_nothing(self, hole):
        arguments = on_a_row([hole, 2, hole, 8], [0.375, 0.875, 2, 0.5])
        assert_values(pyops.deform_attention(*arguments), [2, 8, 0, hole])
        grads = gradients(arguments)
        assert_values(grads.weights, [2, 8, 0, hole])
        assert_values(grads.locations[..., 0], [hole, -32, 0, hole])
        grads = gradients(on_a_row([1, 2, 4, 8], [0.375, 2]), upstream=hole)
        assert_values(grads.value, [0, hole, 0, 0])

    def test_an_attention_weight_of_zero_is_an_ordinary_factor(self):
        assert_values(pyops.deform_attention(*on_a_row([NAN], [0.5], weights=0)), [NAN])

    @pytest.mark.parametrize("mode", MODES)
    def test_a_nan_location_adds_nothing_to_the_gradient_of_the_value(self, mode):
        arguments = on_a_row([1, 2], [NAN])
        assert_values(pyops.deform_attention(*arguments, mode=mode), [NAN])
        grads = gradients(arguments, mode=mode)
        assert_values(grads.value, [0, 0])
        assert_values(grads.weights, [NAN])
        assert_values(grads.locations, [NAN, NAN] if mode == "bilinear" else [0, 0])


@pytest.mark.usefixtures("backend")
class TestPrecision:
    @pytest.mark.parametrize("deterministic", [False, True])
    @pytest.mark.parametrize("uneven", ["channels", "queries"])
    def test_weak_channels_and_pixels_keep_five_digits(self, uneven, deterministic):
        rng = np.random.default_rng(0)
        shapes, queries = [(16, 16)], 256
        centres = (np.indices(shapes[0])[::-1].reshape(2, -1).T + 0.5)[:, None, None, None]
        steps = rng.integers(-32, 33, (1, queries, 2, 1, 4, 2)) / 64
        locations = np.float32((centres + steps) / 16)
        value, weights = (np.float32(rng.random(s)) for s in [(1, 256, 2, 8), steps.shape[:-1]])
        scales = rng.random(16) if uneven == "channels" else np.arange(256)[:, None] // 64 % 2
        upstream = np.float32((1 + rng.random((1, queries, 16))) * 1e-8**scales)
        arguments = upstream, value, shapes, locations, weights
        grads = pyops.deform_attention_backward(*arguments, deterministic=deterministic)
        expected = reference.deform_attention_backward(*arguments)
        np.testing.assert_allclose(grads.value, expected["value"], rtol=1e-5)
        np.testing.assert_allclose(grads.weights, expected["weights"], rtol=1e-5)

    # A GPU's atomics turn exact by themselves only if a level's mean pixel gets many terms.
    @pytest.mark.parametrize(("width", "deterministic"), [(1, False), (4096, True)])
    def test_many_queries_on_one_pixel(self, width, deterministic):
        count = 100_000
        value, shapes, *one = on_a_row([0] * width, [0.5 / width])
        many = [np.broadcast_to(array, (1, count, *array.shape[2:])) for array in one]
        grads = gradients((value, shapes, *many), upstream=0.1, deterministic=deterministic)
        np.testing.assert_allclose(grads.value[0, 0], count / 10, rtol=1e-5)

    def test_many_points_in_one_row(self):
        count = 100_000
        value, locations = np.float32([[[[0.1]]]]), np.full((1, 1, 1, 1, count, 2), 0.5, np.float32)
        arguments = value, [(1, 1)], locations, np.ones(locations.shape[:-1], np.float32)
        np.testing.assert_allclose(pyops.deform_attention(*arguments), count / 10, rtol=1e-5)
        np.testing.assert_allclose(pyops.deform_attention(*arguments, softmax=True), 0.1, rtol=1e-5)

    def test_many_channels_in_one_head(self):
        count = 200_000
        _, *rest = on_a_row([0], [0.5])
        value = np.full((1, 1, 1, count), 0.1, np.float32)
        grads = pyops.deform_attention_backward(np.ones((1, 1, count), np.float32), value, *rest)
        np.testing.assert_allclose(grads.weights, count / 10, rtol=1e-5)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("upstream", [1e-8, 1e5])
def test_a_float32_upstream_gradient_is_not_narrowed(upstream, backend):
    value, *rest = on_a_row([0, 1], [0.5])
    grads = gradients((value.astype(np.float16), *rest), upstream, needs=("locations", "weights"))
    np.testing.assert_allclose(grads.locations[..., 0], 2 * upstream, rtol=1e-6)
    np.testing.assert_allclose(grads.weights, upstream / 2, rtol=1e-6)


@pytest.mark.backends("cpu", "cuda")
def test_a_level_too_long_for_float32_positions(backend):
    width = 2**23 + 2**22
    value = np.zeros((1, width, 1, 1), np.float16)
    value[0, 9 * 2**20] = 1
    assert_values(pyops.deform_attention(value, [(1, width)], *on_a_row([0], [0.75])[2:]), [0.5])


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("shift", [0, 1])
def test_views_on_a_gpu(dtype, shift, backend):
    """The value is a slice of a wider projection, and any array may start at an odd element."""
    torch = peer("torch")

    def view(array):
        memory = torch.from_numpy(np.concatenate([np.zeros(shift, dtype), array.ravel()])).cuda()
        return memory[shift:].view(array.shape)

    for call in ENCODER.but(dtype=dtype).calls():
        tensors = {name: view(array) for name, array in call.arrays.items()}
        tensors["value"] = view(np.tile(call.arrays["value"], (1, 1, 3, 1)))[:, :, 2:4]
        results = {name: result.cpu().numpy() for name, result in call.run(**tensors).items()}
        call.check_results(results, backend)


def test_shapes_may_be_any_array(backend):
    call = PYRAMID.calls()[0]
    array = np.array(PYRAMID.shapes, np.int32)
    for shapes in (array, list(array), pyops.to_device(array, backend.name)):
        call.check_results(call.run(shapes=shapes), backend)


def _zeros(*shape):
    return np.zeros(shape, np.float32)


FLAT = {"locations": _zeros(2, 7, 3, 6, 2), "weights": _zeros(2, 7, 3, 6)}
REFUSALS = [
    ({"shapes": [(6, 9), (3, 4)]}, ["shapes", "66", "69"]),
    ({"shapes": [(6, 9), (2**40, 2**40)]}, ["shapes", "69"]),
    ({"shapes": [(69, 1)]}, ["levels", "2", "1"]),
    ({"shapes": [(69, 1), (0, 5)]}, ["positive", "(0, 5)"]),
    ({"shapes": [(-6, -9), (3, 5)]}, ["positive", "(-6, -9)"]),
    ({"shapes": [6, 9, 3, 5]}, ["shapes", "pairs"]),
    ({"shapes": [(1, 6, 9), (1, 3, 5)]}, ["shapes", "pairs"]),
    ({"shapes": None}, ["shapes", "pairs"]),
    ({"shapes": np.float32([(6, 9), (3, 5)])}, ["shapes", "integer"]),
    ({**FLAT, "points": (3, 4)}, ["points", "7", "6"]),
    ({**FLAT, "points": (2, 2, 2)}, ["points", "3", "2"]),
    ({**FLAT, "points": (7, -1)}, ["points", "-1"]),
    ({**FLAT, "points": (2**62, 2**62)}, ["points"]),
    ({**FLAT, "points": 3}, ["points", "sequence"]),
    (FLAT, ["locations", "points"]),
    ({"points": (3, 3)}, ["locations", "points"]),
    ({"value": _zeros(2, 69, 24)}, ["value", "(2, 69, 24)"]),
    ({"value": _zeros(1, 69, 3, 8)}, ["batch", "2", "1"]),
    ({"value": _zeros(2, 69, 4, 6)}, ["heads", "3", "4"]),
    ({"locations": _zeros(2, 7, 3, 2, 3, 4)}, ["locations", "(2, 7, 3, 2, 3, 4)"]),
    ({"weights": _zeros(2, 7, 3, 2, 4)}, ["weights", "(2, 7, 3, 2, 3)", "(2, 7, 3, 2, 4)"]),
    ({"mode": "nearest"}, ["mode", "discrete", "nearest"]),
    ({"softmax": "yes"}, ["softmax"]),
]


@pytest.mark.parametrize(("changes", "words"), REFUSALS, ids=[" ".join(w) for _, w in REFUSALS])
def test_bad_values_are_refused(changes, words):
    for call in PYRAMID.calls():
        with refused(ValueError, call.name, *words):
            call.run(**changes)


@pytest.mark.parametrize("name", ["value", "locations", "weights"])
def test_integers_are_refused(name):
    for call in PYRAMID.calls():
        with refused(TypeError, call.name, name, "int32"):
            call.run(**{name: call.arrays[name].astype(np.int32)})


def test_mixed_devices_are_refused():
    for call in PYRAMID.calls():
        with refused(ValueError, call.name, "weights", "xpu", "cpu"):
            call.run(weights=pyops.to_device(call.arrays["weights"], "xpu"))


def test_a_wrong_upstream_shape_is_refused():
    with refused(ValueError, "deform_attention_backward", "(2, 7, 24)", "(2, 7, 3, 8)"):
        PYRAMID.calls()[1].run(grad_output=_zeros(2, 7, 3, 8))
