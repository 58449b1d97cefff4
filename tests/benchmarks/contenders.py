"""Who competes on which row."""

from dataclasses import dataclass
from importlib.util import find_spec

from . import peer_runtimes
from .cases import pyops_call

# Each peer, and the modules that it needs.
PEERS = {
    "torch": ("torch", "torchvision"),
    "onnxruntime": ("onnxruntime", "onnx"),
    "openvino": ("openvino",),
    "opencv": ("cv2",),
    "scipy": ("scipy",),
}


def installed_peers():
    return [peer for peer, modules in PEERS.items() if all(map(find_spec, modules))]


def torch_supports(workload):
    cubic_volume = len(workload.shape) == 5 and workload.options.get("mode") == "bicubic"
    return not cubic_volume and workload.function != "deform_conv3d"


def _runtimes(workload):
    """The forward-only CPU peers that have this workload's operator and options."""
    if workload.options.get("coords") == "pixel":
        if workload.image_dtype == "uint8":
            return ["opencv"]
        return ["scipy"] if len(workload.shape) == 5 else []
    if workload.plain or workload.operator == "cross":
        return []
    flat = len(workload.shape) == 4 and workload.operator != "max_unpool"
    return ["onnxruntime", "openvino"] if flat else ["onnxruntime"]


@dataclass(frozen=True)
class Field:
    """The contenders that were asked for."""

    peers: tuple[str, ...]
    compiled_dtypes: tuple[str, ...]
    xpu: bool

    def on(self, row):
        """Return the names of the contenders on a row, ours first."""
        workload, forward = row.workload, row.direction == "forward"
        ours, peers = ["pyops"], []
        if row.device == "cuda":
            scatters = ["max_unpool"] if forward else ["grid_sample", "deform_conv"]
            if workload.operator in scatters:
                ours.append("deterministic")
            if row.dtype != "bfloat16":  # torchvision has none; it is set against float16
                peers = ["torch"]
        elif row.dtype == "float32":
            if self.xpu and workload.function != "deform_conv3d" and not workload.plain:
                ours.append("xpu")
            peers = ["torch", *(_runtimes(workload) if forward else [])]
        peers = [peer for peer in peers if peer in self.peers and torch_supports(workload)]
        # To the compiler, torchvision's operator is opaque: there is nothing new to time.
        compiles = row.dtype in self.compiled_dtypes and workload.operator != "deform_conv"
        if row.device == "cuda" and compiles and "torch" in peers:
            peers.append("compile")
        return ours + peers


def prepare(row, contender, threads):
    """Return a contender's call for a row, with everything but the call itself done."""
    match contender:
        case "pyops":
            return pyops_call(row, backend=row.device)
        case "deterministic":
            return pyops_call(row, backend=row.device, deterministic=True)
        case "xpu":
            return pyops_call(row, backend="xpu")
        case "torch" | "compile":
            from . import peer_torch

            return peer_torch.prepare(row, compiled=contender == "compile")
    return getattr(peer_runtimes, contender)(row, threads)
