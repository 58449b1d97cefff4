"""What every function does with arrays: their kinds and layouts, ``out=`` and ``needs=``."""

import collections
import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import pyops
from pyops._core.call import _idle_plans
from tests.ops.table import each_function, one_call_of_each_function
from tests.support.accuracy import assert_same_bits
from tests.support.backends import Target, peer
from tests.support.checks import refused
from tests.support.memory import LAYOUTS, Guarded, arrange

CPU = Target("cpu")


def converted(call, convert):
    return {name: convert(array) for name, array in call.arrays.items()}


def fresh_results(call):
    return {name: np.zeros(e.value.shape, e.dtype) for name, e in call.expected.items()}


class TestKinds:
    @each_function()
    def test_read_only(self, call):
        arrays = converted(call, lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape))
        call.check_results(call.run(**arrays), CPU)

    @each_function()
    def test_memory_mapped(self, call, tmp_path):
        arrays = {}
        for name, array in call.arrays.items():
            np.save(tmp_path / name, array)
            arrays[name] = np.load(tmp_path / f"{name}.npy", mmap_mode="r")
        call.check_results(call.run(**arrays), CPU)

    @each_function()
    def test_nested_lists(self, call):
        wide = converted(call, lambda a: a.astype(float) if a.dtype.kind == "f" else a)
        expected = call.run(**wide)
        for name, result in call.run(**converted(call, np.ndarray.tolist)).items():
            assert_same_bits(result, expected[name], name)

    def test_a_path_is_not_taken_for_an_image(self):
        with refused(TypeError, "resize", "input must be an array, got str"):
            pyops.resize("photo.png", (2, 2))

    def test_lists_of_integers_serve_as_coordinates(self):
        result = pyops.grid_sample([[[[1.0, 2.0]]]], [[[[1, 0]]]], coords="pixel")
        assert result.tolist() == [[[[2.0]]]]

    @each_function()
    def test_broadcast(self, call, backend):
        if str(backend) in call.unsupported:
            return
        for axis in 0, 1, -1:
            arrays = {
                name: np.broadcast_to(array.take([0], axis), array.shape)
                for name, array in call.arrays.items()
                if array.ndim > 1 and name != "indices"
            }
            expected = call.run(**{name: array.copy() for name, array in arrays.items()})
            for name, result in call.run(**arrays).items():
                np.testing.assert_allclose(result, expected[name], rtol=1e-5, atol=1e-4)

    @each_function()
    @pytest.mark.parametrize("value", [None, "text", [[1.0], [1.0, 2.0]], object()], ids=type)
    def test_what_is_no_array(self, call, value):
        name = next(iter(call.arrays))
        with refused(
            ValueError if isinstance(value, list) else TypeError, call.name, name, "array"
        ):
            call.run(**{name: value})

    def test_numpy_scalars_and_arrays_serve_as_options(self):
        image = np.arange(48, dtype=np.float32).reshape(1, 1, 6, 8)
        result = pyops.max_pool2d(image, np.int32(2), np.array([2, 1]), [0, 1], ceil_mode=np.True_)
        assert_same_bits(result, pyops.max_pool2d(image, 2, (2, 1), (0, 1), ceil_mode=True))
        result = pyops.upsample_bilinear(image, scale_factor=np.float32(2))
        assert_same_bits(result, pyops.upsample_bilinear(image, np.array([12, 16])))

    @pytest.mark.parametrize("value", [1j, np.complex64(1j)], ids=type)
    def test_a_complex_number_is_no_real_option(self, value):
        with refused(ValueError, "upsample_bilinear", "scale_factor", "real number"):
            pyops.upsample_bilinear(np.ones((1, 1, 2, 2)), scale_factor=2 + value)

    def test_any_nan_as_a_fill_value_reuses_one_plan(self):
        image, grid = np.ones((1, 1, 1, 1)), np.full((1, 1, 1, 2), 9.0)
        misses = set()
        for nan in np.full(3, np.nan):
            assert np.isnan(pyops.grid_sample(image, grid, padding_mode="constant", fill_value=nan))
            misses.add(_idle_plans.cache_info().misses)
        assert len(misses) == 1

    def test_the_two_zeros_are_different_fill_values(self):
        image, grid = np.ones((1, 1, 1, 1)), np.full((1, 1, 1, 2), 9.0)
        for zero in (0.0, -0.0, 0):
            result = pyops.grid_sample(image, grid, "nearest", "constant", fill_value=zero)
            assert np.signbit(result) == np.signbit(zero)


def with_a_hole(array):
    return np.ma.array(array, mask=np.arange(array.size).reshape(array.shape) == array.size - 1)


class TestMaskedArrays:
    HEIGHTS = np.ma.masked_equal([100.0, -32768, 120], -32768)

    @each_function()
    def test_a_hole_in_any_argument(self, call):
        for name, array in call.arrays.items():
            with refused(TypeError, call.name, name, ".filled(np.nan)"):
                call.run(**{name: with_a_hole(array)})

    @each_function()
    def test_a_hole_in_out(self, call):
        out = {name: with_a_hole(array) for name, array in fresh_results(call).items()}
        with refused(TypeError, call.name, "out", "masked"):
            call.run(out=call.as_out(out))

    @each_function()
    def test_nothing_masked(self, call):
        arrays = converted(call, lambda a: np.ma.array(a, mask=False))
        call.check_results(call.run(**arrays), CPU)

    @pytest.mark.parametrize(
        "x",
        [
            [HEIGHTS],
            ([[1, 2, 3], HEIGHTS],),
            collections.deque([HEIGHTS]),
            [1, np.ma.masked, 3],
            type("Variable", (), {"__array__": lambda *_, x=HEIGHTS, **__: x})(),
        ],
        ids=["list", "nested", "deque", "constant", "converted"],
    )
    def test_a_hole_inside_something_else(self, x):
        with refused(TypeError, "cross", "x", "masked"):
            pyops.cross(x, [1.0, 0, 0])
        with refused(TypeError, "to_device", "array", "masked"):
            pyops.to_device(x, "cpu")

    def test_a_list_that_holds_itself(self):
        x = []
        x.append(x)
        with refused(ValueError, "cross", "x", "regular"):
            pyops.cross(x, x)


class TestLayouts:
    @each_function()
    @pytest.mark.parametrize("layout", ["contiguous", "fortran", "reversed", "strided"])
    def test_results_are_contiguous(self, call, layout):
        for result in call.run(**converted(call, lambda a: arrange(a, layout))).values():
            assert type(result) is np.ndarray
            assert result.flags.c_contiguous and result.flags.writeable and result.flags.aligned

    @each_function()
    def test_results_are_channels_last_if_the_input_is(self, call, backend):
        has_images = not call.name.startswith(("cross", "deform_attention"))
        if str(backend) not in call.unsupported and has_images:
            results = call.run(**converted(call, lambda a: arrange(a, "channels_last")))
            assert np.moveaxis(next(iter(results.values())), 1, -1).flags.c_contiguous

    @pytest.mark.parametrize("layout", LAYOUTS[:4])
    def test_python_does_not_copy_the_image(self, layout):
        image = arrange(np.ones((2, 8, 100, 100), np.float32), layout)
        grid = np.zeros((2, 1, 3, 2), np.float32)
        pyops.grid_sample(image, grid)
        tracemalloc.start()
        pyops.grid_sample(image, grid)
        pyops.grid_sample_backward(np.ones((2, 8, 1, 3), np.float32), image, grid, needs="grid")
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < image[0].nbytes

    @pytest.mark.parametrize(("name", "arrays"), [("resize", ()), ("warp", (np.eye(3),))])
    def test_a_layout_is_advised_only_if_none_was_given(self, name, arrays):
        for layout in None, "NHWC":
            with refused(ValueError, name, "3", "2") as caught:
                getattr(pyops, name)(np.ones((1, 4, 4, 3)), *arrays, (5, 5, 3), layout=layout)
            assert ("layout" in str(caught.value)) == (layout is None)

    def test_a_few_samples_of_an_image_too_large_to_copy(self):
        image = np.broadcast_to(np.float32([1, 2, 3])[:, None, None], (1, 3, 2**20, 2**20))
        result = pyops.grid_sample(image, np.zeros((1, 1, 1, 2), np.float32))
        assert result.ravel().tolist() == [1, 2, 3]


class TestOut:
    @each_function()
    def test_any_layout(self, call, backend):
        if str(backend) in call.unsupported:
            return
        for layout in LAYOUTS[:-1]:
            out = {n: Guarded(a.shape, a.dtype, layout) for n, a in fresh_results(call).items()}
            results = call.run(out=call.as_out({name: g.array for name, g in out.items()}))
            call.check_results(results, backend)
            for name, guarded in out.items():
                assert results[name] is guarded.array, layout
                assert guarded.gaps_are_intact(), layout

    @each_function()
    @pytest.mark.parametrize(
        ("exception", "word", "spoil"),
        [
            (ValueError, "shape", lambda a: a[1:]),
            (ValueError, "shape", lambda a: a[None]),
            (TypeError, "dtype", lambda a: a.astype(np.float64)),
            (TypeError, "list", lambda a: a.tolist()),
            (ValueError, "writable", lambda a: np.broadcast_to(a, a.shape)),
            (ValueError, "overlap itself", lambda a: as_strided(a, strides=[0] * a.ndim)),
        ],
        ids=["shape", "rank", "dtype", "list", "read-only", "self-overlap"],
    )
    def test_a_buffer_that_does_not_fit(self, call, exception, word, spoil):
        out = fresh_results(call)
        name = next(iter(out))
        with refused(exception, call.name, "out", word):
            call.run(out=call.as_out({**out, name: spoil(out[name])}))

    @each_function()
    def test_overlap_with_an_input(self, call):
        out = fresh_results(call)
        result = next(iter(out))
        for name, array in call.arrays.items():
            shared = np.zeros(array.nbytes + out[result].nbytes, np.uint8)
            input = np.ndarray(array.shape, array.dtype, shared)
            input[...] = array
            out[result] = np.ndarray(out[result].shape, np.float32, shared, array.nbytes - 4)
            with refused(ValueError, call.name, "overlap"):
                call.run(**{name: input}, out=call.as_out(out))
            out[result] = np.ndarray(out[result].shape, np.float32, shared, array.nbytes)
            call.check_results(call.run(**{name: input}, out=call.as_out(out)), CPU)

    def test_gradients_that_overlap_each_other(self):
        x = np.ones((4, 3))
        with refused(ValueError, "cross_backward", "overlap"):
            pyops.cross_backward(x, x, x, out=dict.fromkeys("xy", np.empty((4, 3))))

    @each_function("needs")
    def test_gradients_without_a_buffer_are_allocated(self, call):
        name, buffer = fresh_results(call).popitem()
        results = call.run(out={name: buffer})
        call.check_results(results, CPU)
        assert results[name] is buffer

    @each_function("needs")
    def test_gradients_go_by_name(self, call):
        out = fresh_results(call)
        with refused(ValueError, call.name, "out", "speed"):
            call.run(out={"speed": next(iter(out.values()))})
        with refused(TypeError, call.name, "out"):
            call.run(out=next(iter(out.values())))

    def test_indices_need_a_pair(self):
        call = one_call_of_each_function()["max_pool2d"]
        with refused(TypeError, "max_pool2d", "out"):
            call.run(out=fresh_results(call)["output"])


class TestNeeds:
    @each_function("needs")
    def test_fields_follow_the_arguments(self, call):
        grads = call.function(**call.arrays, **call.options)
        assert grads._fields == tuple(call.arrays)[1:]
        assert type(grads) is getattr(pyops, type(grads).__name__)

    @each_function("needs")
    def test_a_name_or_any_collection_of_names(self, call):
        name = list(call.expected)[1]
        for needs in name, [name], {name}, (name, name):
            assert list(call.run(needs=needs)) == [name]
        assert call.run(needs=()) == {}

    @each_function("needs")
    def test_an_unknown_name(self, call):
        with refused(ValueError, call.name, "needs", "speed", *call.expected):
            call.run(needs="speed")


def test_a_palette_is_not_taken_for_grey_levels():
    photo = peer("PIL.Image").new("RGB", (4, 3), (200, 100, 0))
    assert (pyops.resize(photo, 2, layout="HWC") == (200, 100, 0)).all()
    with refused(TypeError, "resize", "input", "palette"):
        pyops.resize(photo.convert("P"), 2, layout="HW")
