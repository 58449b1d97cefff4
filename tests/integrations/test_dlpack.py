"""DLPack's flags, versions and streams, as far as they go without a GPU."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

import pyops
from tests.support.backends import peer
from tests.support.checks import refused

pytestmark = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy has DLPack 1 from 2.1"
)

X, Y, Z = np.eye(3, dtype=np.float32)
HOST, READ_ONLY, IS_COPIED = (1, 0), 1, 2


class Managed(ctypes.Structure):
    """The beginning of a DLManagedTensorVersioned."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32),
    )

    @classmethod
    def of(cls, capsule):
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        pointer = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
        return cls.from_address(pointer(capsule, b"dltensor_versioned"))


class Producer:
    """Exports a NumPy array, with some fields of the capsule changed."""

    def __init__(self, array, **fields):
        self.array, self.fields = array, fields

    def __dlpack_device__(self):
        return HOST

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__(**options)
        for name, value in self.fields.items():
            setattr(Managed.of(capsule), name, value)
        return capsule


class Old(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Immutable(Producer):
    """Like JAX, it takes the keywords of version 1, and answers with an older capsule."""

    def __dlpack__(self, **options):
        return self.array.__dlpack__()


class Copying(Producer):
    def __dlpack__(self, copy=None, **options):
        if copy is False:
            raise BufferError("there is no memory to share")
        return self.array.copy().__dlpack__(**options)


class WithoutCopyKeyword(Producer):
    def __dlpack__(self, stream=None, max_version=None):
        return self.array.__dlpack__(max_version=max_version)


class TestAsConsumer:
    @pytest.mark.parametrize(
        "produce",
        [
            Old,
            Immutable,
            Copying,
            lambda array: Producer(array, flags=READ_ONLY),
            lambda array: Producer(array.copy(), flags=IS_COPIED),
        ],
        ids=["old", "immutable", "copying", "read-only", "copied"],
    )
    def test_what_can_be_read_but_not_written(self, produce):
        x = X.copy()
        assert pyops.cross(produce(x), Y).tolist() == Z.tolist()
        with refused(ValueError, "cross", "out", "writable"):
            pyops.cross(X, Y, out=produce(x))
        assert x.tolist() == X.tolist()

    @pytest.mark.parametrize(
        "produce", [Producer, WithoutCopyKeyword, lambda a: Producer(a, minor=9)]
    )
    def test_what_can_be_written(self, produce):
        out = produce(np.zeros(6, np.float32)[::-2])
        assert pyops.cross(X, Y, out=out) is out
        assert out.array.tolist() == Z.tolist()

    @pytest.mark.parametrize(
        ("fields", "words"),
        [({"major": 2}, "version 1"), ({"data": 0}, "no data"), ({"device": 2}, "another device")],
    )
    def test_a_capsule_that_cannot_be_read_is_released(self, fields, words):
        x = X.copy()
        alive = weakref.ref(x)
        with refused(ValueError, "cross", "y", words):
            pyops.cross(X, Producer(x, **fields))
        del x
        gc.collect()
        assert alive() is None

    def test_a_capsule_that_has_been_used(self):
        capsule, stale = X.__dlpack__(), Producer(X)
        stale.__dlpack__ = lambda **options: capsule
        np.from_dlpack(stale)
        with refused(TypeError, "cross", "x", "unused"):
            pyops.cross(stale, Y)

    def test_a_placeholder(self):
        tracer = type("Tracer", (), {"__dlpack__": None})()
        with refused(TypeError, "cross", "y", "Tracer", "jax.jit"):
            pyops.cross(X, tracer)

    def test_jax(self):
        jax = peer("jax")
        with jax.default_device(jax.devices("cpu")[0]):
            x = jax.numpy.array(X)
            assert pyops.cross(x, Y).tolist() == Z.tolist()
            with refused(ValueError, "cross", "out", "writable"):
                pyops.cross(X, Y, out=x)
            for transform in jax.jit, jax.grad, jax.vmap:
                with pytest.raises(TypeError, match=r"^cross: x is a \w*Tracer"):
                    transform(lambda x: pyops.cross(x, Y))(x)
            x.delete()
            with refused(ValueError, "cross", "x", "DLPack"):
                pyops.cross(x, Y)


class TestAsProducer:
    def test_versions(self, backend):
        array = pyops.to_device(X, backend.name)
        for version in None, (0, 8):
            assert '"dltensor"' in repr(array.__dlpack__(max_version=version))
        for version in (1, 0), (1, 9), (2, 0):
            capsule = array.__dlpack__(max_version=version)
            assert (Managed.of(capsule).major, Managed.of(capsule).flags) == (1, 0)

    def test_a_copy_is_flagged(self, backend):
        array = pyops.to_device(X, backend.name)
        capsules = [array.__dlpack__(max_version=(1, 0), copy=copy) for copy in (None, False, True)]
        default, shared, copied = map(Managed.of, capsules)
        assert default.data == shared.data != copied.data
        assert (shared.flags, copied.flags, copied.device) == (0, IS_COPIED, shared.device)

    def test_on_the_host(self):
        array = pyops.to_device(X, "cpu")
        np.from_dlpack(array, copy=True)[:] = 7
        np.from_dlpack(array)[1] = 2
        assert np.from_dlpack(array, copy=True).tolist() == [1, 2, 0]

    @pytest.mark.backends("cuda", "xpu")
    def test_to_the_host(self, backend):
        array = pyops.to_device(X, backend.name)
        assert np.from_dlpack(array, device="cpu").tolist() == X.tolist()
        capsule = array.__dlpack__(max_version=(1, 0), dl_device=HOST)
        assert Managed.of(capsule).flags == IS_COPIED
        with pytest.raises(BufferError, match="copy"):
            np.from_dlpack(array, device="cpu", copy=False)
        with pytest.raises(BufferError, match="device"):
            array.__dlpack__(dl_device=(10, 0))

    def test_streams(self, backend):
        array = pyops.to_device(X, backend.name)
        allowed = [None, -1, 1, 2] if backend.name == "cuda" else [None, -1]
        for stream in allowed:
            array.__dlpack__(stream=stream)
        for stream in {0, 1, -2} - set(allowed):
            with refused(ValueError, "__dlpack__", "stream"):
                array.__dlpack__(stream=stream)
