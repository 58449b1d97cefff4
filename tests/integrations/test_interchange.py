"""Arrays of other libraries, and arrays that stay on a device."""

import gc

import numpy as np
import pytest

import pyops
from tests.ops.table import each_function, one_call_of_each_function
from tests.support.accuracy import FLOATS, assert_same_bits
from tests.support.backends import peer
from tests.support.checks import refused
from tests.support.memory import LAYOUTS, arrange


class OnlyDLPack:
    """An array of a library that pyops knows nothing about."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@each_function()
def test_dlpack_arrays_on_the_host_come_back_as_numpy(call, backend):
    if str(backend) not in call.unsupported:
        results = call.run(**{name: OnlyDLPack(array) for name, array in call.arrays.items()})
        assert {type(result) for result in results.values()} == {np.ndarray}
        call.check_results(results, backend)


@pytest.mark.backends("cuda", "xpu")
class TestDeviceArray:
    @pytest.mark.parametrize("dtype", ["float32", "int64"])
    def test_round_trip(self, dtype, backend):
        values = np.arange(120).reshape(2, 3, 4, 5).astype(dtype)
        for array in (*(arrange(values, layout) for layout in LAYOUTS), values[:0]):
            on_device = pyops.to_device(array, backend.name)
            assert isinstance(on_device, pyops.DeviceArray)
            assert (on_device.shape, on_device.dtype) == (array.shape, dtype)
            np.testing.assert_array_equal(on_device.numpy(), array)

    def test_it_is_a_copy(self, backend):
        array = np.ones(3, np.float32)
        on_device = pyops.to_device(array, backend.name)
        array[:] = on_device.numpy()[:] = 0
        assert on_device.numpy().tolist() == [1, 1, 1]

    @each_function()
    def test_results_stay_on_the_device(self, call, backend):
        if str(backend) in call.unsupported:
            return
        arrays = {name: pyops.to_device(a, backend.name) for name, a in call.arrays.items()}
        results = call.run(**arrays, backend="auto")
        del arrays
        gc.collect(0)
        call.check_results({name: result.numpy() for name, result in results.items()}, backend)

    def test_out(self, backend):
        x, y, out = (pyops.to_device(row, backend.name) for row in np.eye(3, dtype=np.float32))
        assert pyops.cross(y, x, out=out) is out
        assert out.numpy().tolist() == [0, 0, -1]
        with refused(ValueError, "cross", "overlap"):
            pyops.cross(x, y, out=x)

    def test_it_stays_with_its_backend(self, backend):
        on_host = np.ones(3, np.float32)
        on_device = pyops.to_device(on_host, backend.name)
        with refused(ValueError, "cross", backend.name):
            pyops.cross(on_device, on_device, backend="cpu")
        with refused(ValueError, "cross", backend.name):
            pyops.cross(on_device, on_host)


class TestTorchOnTheHost:
    @staticmethod
    def to_torch(array):
        torch = peer("torch")
        if array.dtype == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    @pytest.mark.parametrize("layout", ["contiguous", "channels_last", "strided"])
    @pytest.mark.parametrize("dtype", FLOATS)
    def test_tensors_come_back_as_tensors(self, dtype, layout):
        for call in one_call_of_each_function(dtype=dtype).values():
            arrays = {name: arrange(array, layout) for name, array in call.arrays.items()}
            expected = call.run(**arrays)
            results = call.run(**{name: self.to_torch(array) for name, array in arrays.items()})
            for name, result in results.items():
                wanted = self.to_torch(expected[name])
                assert (result.dtype, result.stride()) == (wanted.dtype, wanted.stride())
                assert result.equal(wanted), call.name

    def test_on_every_backend(self, backend):
        call = one_call_of_each_function()["grid_sample_backward"]
        results = call.run(**{name: self.to_torch(a.copy()) for name, a in call.arrays.items()})
        call.check_results({name: result.numpy() for name, result in results.items()}, backend)

    def test_out(self):
        torch = peer("torch")
        x, y, _ = torch.eye(3)
        out = torch.empty(6)[::2]
        assert pyops.cross(x, y, out=out) is out
        assert out.tolist() == [0, 0, 1]

    def test_lazy_conjugates_and_negations_are_honoured(self):
        torch = peer("torch")
        x, y = torch.tensor([[1j, 2, 0], [0, 1 + 1j, 3j]])
        for view in torch.conj, lambda tensor: tensor.conj().imag:
            assert pyops.cross(view(x), view(y)).equal(torch.linalg.cross(view(x), view(y)))

    def test_a_tensor_that_requires_grad_points_to_pyops_torch(self):
        torch = peer("torch")
        x, y = torch.eye(3)[0].requires_grad_(), torch.eye(3)[1]
        with refused(ValueError, "cross", "pyops.torch"):
            pyops.cross(x, y)
        with torch.no_grad():
            assert_same_bits(pyops.cross(x, y).numpy(), np.float32([0, 0, 1]))

    def test_tensors_without_plain_memory(self):
        torch = peer("torch")
        for x in torch.ones(3, device="meta"), torch.ones(3).to_sparse():
            with pytest.raises((TypeError, ValueError), match=r"^cross"):
                pyops.cross(x, x)
