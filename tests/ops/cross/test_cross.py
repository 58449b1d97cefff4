"""cross and its gradients."""

from dataclasses import replace

import numpy as np
import pytest

import pyops
from tests.ops.cross.cases import Cross
from tests.support.accuracy import FLOATS
from tests.support.checks import assert_values, refused

from . import reference


def test_the_axis_means_what_it_does_in_numpy(backend):
    rng = np.random.default_rng(0)
    for x_shape, y_shape, axis in (
        ((3, 4, 5), (3, 5), 0),
        ((2, 3, 4), (4, 3), 1),
        ((3,), (2, 3), -1),
    ):
        x, y = (rng.integers(-9, 9, shape).astype(np.float32) for shape in (x_shape, y_shape))
        np.testing.assert_array_equal(pyops.cross(x, y, axis), np.cross(x, y, axis=axis))


def test_a_vector_with_itself_is_exactly_zero(backend):
    for dtype in ["float32"] if backend.name == "xpu" else FLOATS:
        for case in Cross((37, 3)), Cross((2, 3, 19), axis=1), Cross((2, 3, 1031), axis=1):
            a = case.but(dtype=dtype).calls()[0].arrays["x"]
            assert not pyops.cross(a, a, case.axis).any(), dtype


@pytest.mark.parametrize(
    "case", [Cross((150, 3)), Cross((2, 3, 75), axis=1), Cross((40, 3, 5), axis=1)]
)
def test_a_non_finite_component_stays_in_its_own_vector(case, backend):
    for call in case.calls():
        arrays = {name: array.copy() for name, array in call.arrays.items()}
        arrays["x"].flat[::37], arrays["y"].flat[5::41] = np.inf, np.nan
        with np.errstate(invalid="ignore"):
            exact = getattr(reference, call.name)(**arrays, axis=case.axis)
        for name, result in call.run(**arrays).items():
            value = exact if name == "output" else exact[name]
            replace(call.expected[name], value=value).check(result, name)


@pytest.mark.backends("cpu", "cuda")
class TestOtherTypes:
    @pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
    def test_complex_gradients_conjugate(self, dtype, backend):
        x, y, upstream = np.array([[1j, 2, 0], [0, 1 + 1j, 3j], [1, 1j, 2]], dtype)
        assert_values(pyops.cross(x, y), [6j, 3, -1 + 1j])
        grads = pyops.cross_backward(upstream, x, y)
        assert_values(grads.x, [-1 - 2j, -3j, -1 + 1j])
        assert_values(grads.y, [-4, -2j, 1])

    def test_float16_products_do_not_overflow(self, backend):
        assert_values(pyops.cross(*np.float16([[0, 300, 300], [0, 300, 301]])), [300, 0, 0])

    @pytest.mark.parametrize("dtype", [np.int32, np.int64])
    def test_integers_wrap(self, dtype, backend):
        x, y = np.array([[0, np.iinfo(dtype).max, 0], [0, 0, 2]], dtype)
        assert pyops.cross(x, y).tolist() == [-2, 0, 0]


X = np.ones((4, 3), np.float32)
BAD_ARGUMENTS = [
    (ValueError, {"axis": 0}, ["axis", "(4, 3)"]),
    (ValueError, {"axis": 2}, ["axis", "(4, 3)"]),
    (ValueError, {"axis": -3}, ["axis", "(4, 3)"]),
    (ValueError, {"y": X[:, :1]}, ["y", "(4, 1)"]),
    (ValueError, {"y": X[:2]}, ["(4, 3)", "(2, 3)"]),
    (ValueError, {"y": X[0, 0]}, ["y"]),
    (ValueError, {"y": X[0], "axis": None}, ["axis"]),
    (ValueError, {"x": X[:, :2], "y": X[:, :2], "axis": None}, ["(4, 2)"]),
    (ValueError, {"axis": 1.0}, ["axis"]),
    (TypeError, {"x": X.astype(bool), "y": X.astype(bool)}, ["bool"]),
    (TypeError, {"y": X.astype(object)}, ["y", "object"]),
]


class TestBadInput:
    @pytest.mark.parametrize(("exception", "changes", "words"), BAD_ARGUMENTS)
    def test_both_directions(self, exception, changes, words):
        arguments = {"x": X, "y": X, **changes}
        with refused(exception, "cross", *words):
            pyops.cross(**arguments)
        with refused(exception, "cross_backward", *words):
            pyops.cross_backward(X, **arguments)

    @pytest.mark.parametrize("dtype", ["int32", "complex64"])
    def test_backward_needs_operands_of_one_kind(self, dtype):
        y = X.astype(dtype)
        with refused(TypeError, "cross_backward", "float32", dtype):
            pyops.cross_backward(X.astype(np.result_type(X, y)), X, y)

    def test_upstream_of_another_shape(self):
        with refused(ValueError, "cross_backward", "grad_output", "(4, 3)"):
            pyops.cross_backward(X[:2], X, X)
