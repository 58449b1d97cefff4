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
    "pillow": ("PIL",),
    "cykooz": ("cykooz_resizer",),
    "pic_scale": ("pic_scale", "PIL"),
    "deformops": ("deformops",),
}


def installed_peers():
    return [peer for peer, modules in PEERS.items() if all(map(find_spec, modules))]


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
            if row.direction == workload.scatters:
                ours.append("deterministic")
            if row.dtype != "bfloat16":  # torchvision has none; it is set against float16
                peers = ["torch", *workload.specialists]
        elif row.dtype == "float32":
            if self.xpu and workload.runs_on_xpu and not workload.plain:
                ours.append("xpu")
            peers = ["torch", *(workload.runtimes if forward else [])]
        peers = [peer for peer in peers if peer in self.peers and workload.runs_in_torch]
        compiles = row.dtype in self.compiled_dtypes and workload.compiles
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
        case _ if contender in row.workload.specialists:
            from . import peer_torch

            return peer_torch.prepare(row, library=contender)
    return getattr(peer_runtimes, contender)(row, threads)
