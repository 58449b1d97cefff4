"""Arrays of other libraries, and arrays that stay on a device."""

import gc
import sys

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
        meta, sparse = torch.ones(3, device="meta"), torch.ones(3).to_sparse()
        with refused(ValueError, "cross", "x", "meta"):
            pyops.cross(meta, meta)
        with refused(TypeError, "cross", "x", "dense"):
            pyops.cross(sparse, sparse)

    @pytest.mark.filterwarnings("ignore:.*prototype")
    @pytest.mark.parametrize("kind", ["jagged", "nested", "masked", "freed", "fake"])
    def test_tensors_that_only_look_dense(self, kind):
        torch = peer("torch")
        x = torch.ones(2, 3)
        if kind in ("jagged", "nested"):
            layout = torch.jagged if kind == "jagged" else torch.strided
            x = torch.nested.nested_tensor([x, x[:1]], layout=layout)
        elif kind == "masked":
            x = torch.masked.masked_tensor(x, x > 0)
        elif kind == "freed":
            x = x[1]
            x.untyped_storage().resize_(0)
        else:
            x = torch._subclasses.FakeTensorMode().from_tensor(x[1])
        words = {"jagged": "nested", "nested": "nested", "fake": "pyops.torch"}.get(kind, "no data")
        with refused(TypeError, "cross", "x", words):
            pyops.cross(x, x)
        with refused(TypeError, "to_device", "array", words):
            pyops.to_device(x, "cpu")

    @pytest.mark.filterwarnings("ignore:.*(torch.jit|deprecated)")
    @pytest.mark.parametrize(
        "tracer",
        ["real", "fake", "symbolic", "pre_dispatch", "jit", "export", "functional", "vmap", "grad"],
    )
    @pytest.mark.parametrize("role", ["first", "second", "out"])
    def test_tracing_points_to_pyops_torch(self, tracer, role):
        torch, make_fx = peer("torch"), peer("torch.fx.experimental.proxy_tensor").make_fx
        y = np.ones(3, np.float32)

        class Cross(torch.nn.Module):
            def forward(self, x):
                if role == "out":
                    return pyops.cross(y, y, out=x)
                return pyops.cross(x, y) if role == "first" else torch.tensor(pyops.cross(y, x))

        traces = {
            "pre_dispatch": make_fx(Cross(), pre_dispatch=True),
            "jit": lambda x: torch.jit.trace(Cross(), x),
            "export": lambda x: torch.export.export(Cross(), (x,), strict=False),
            "functional": torch.func.functionalize(Cross()),
            "vmap": lambda x: torch.vmap(Cross())(x[None]),
            "grad": torch.func.grad(Cross()),
        }
        trace = traces.get(tracer) or make_fx(Cross(), tracing_mode=tracer)
        with pytest.raises(TypeError, match=r"^cross: .* pyops\.torch"):
            trace(torch.ones(2, 3)[1])

    def test_a_tangent_is_not_dropped(self):
        torch = peer("torch")
        x, y, _ = torch.eye(3)
        with torch.autograd.forward_ad.dual_level():
            with refused(ValueError, "cross", "x", "tangent"):
                pyops.cross(torch.autograd.forward_ad.make_dual(x, y), y)
            assert pyops.cross(x, y).tolist() == [0, 0, 1]

    def test_modes_that_record_no_graph_are_no_obstacle(self):
        torch, flops = peer("torch"), peer("torch.utils.flop_counter")
        x, y, z = torch.eye(3)
        with torch.device("cpu"), flops.FlopCounterMode(display=False):
            assert pyops.cross(x, y).equal(z)
        assert torch.vmap(lambda t: t + pyops.cross(x, y))(z[None]).equal(2 * z[None])
        assert torch.compile(lambda t: pyops.cross(t + x, y), backend="eager")(x).equal(2 * z)

    def test_to_device_honours_lazy_bits(self, backend):
        z = peer("torch").tensor([1 + 2j, 3 + 4j])
        assert pyops.to_device(z.conj().imag, backend.name).numpy().tolist() == [-2, -4]
        assert pyops.to_device(z.conj(), "cpu").numpy().tolist() == [1 - 2j, 3 - 4j]

    def test_bfloat16_without_ml_dtypes(self, monkeypatch):
        torch = peer("torch")
        x = torch.ones(3, dtype=torch.bfloat16)
        monkeypatch.setitem(sys.modules, "ml_dtypes", None)
        with refused(ModuleNotFoundError, "cross", "x", "bfloat16", "pip install ml_dtypes"):
            pyops.cross(OnlyDLPack(x), x)
        on_device = pyops.to_device(x, "cpu")
        assert torch.from_dlpack(on_device).equal(x)
        with pytest.raises(ModuleNotFoundError, match="pip install ml_dtypes"):
            on_device.numpy()
