"""ONNX Runtime, OpenVINO, OpenCV and SciPy as contenders: forward only, on the CPU."""

import os
import sys
from functools import partial

import numpy as np

from .cases import arrays_of
from .workloads import result_shape

# Both runtimes report their use to their makers unless told not to.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


def _corner_rule(options):
    return "align_corners" if options["align_corners"] else "half_pixel"


def _onnx_node(workload, arrays):
    """Return the ONNX operator, its inputs in order, and its attributes."""
    options, rank = workload.options, len(workload.shape) - 2
    match workload.operator:
        case "grid_sample":
            attributes = {
                "mode": options.get("mode", "linear").removeprefix("bi"),
                "padding_mode": options.get("padding_mode", "zeros"),
                "align_corners": int(options.get("align_corners", False)),
            }
            return "GridSample", arrays, attributes
        case "deform_conv":
            attributes = {
                "strides": [options["stride"]] * rank,
                "pads": [options["padding"]] * 2 * rank,
                "group": workload.recipe["groups"],
                "offset_group": workload.recipe["offset_groups"],
            }
            order = ("input", "weight", "offset", "bias", "mask")
            return "DeformConv", {name: arrays.get(name) for name in order}, attributes
        case "upsample":
            inputs = arrays | {
                "roi": None,
                "scales": None,
                "sizes": np.int64(result_shape(workload)),
            }
            attributes = {"mode": "linear", "coordinate_transformation_mode": _corner_rule(options)}
            return "Resize", inputs, attributes
    # ONNX counts unpooling indices over the whole tensor, not within a plane.
    batch, channels, *size = result_shape(workload)
    planes = np.arange(batch * channels).reshape(batch, channels, *[1] * rank)
    inputs = arrays | {"indices": arrays["indices"] + planes * np.prod(size)}
    window = [options["kernel_size"]] * rank
    return "MaxUnpool", inputs, {"kernel_shape": window, "strides": window}


def onnxruntime(row, threads):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    operator, inputs, attributes = _onnx_node(row.workload, arrays_of(row)[0])
    names = ["" if array is None else name for name, array in inputs.items()]
    feeds = {name: inputs[name] for name in names if name}
    constants = [numpy_helper.from_array(feeds.pop(n), n) for n in {"weight", "sizes"} & {*feeds}]
    graph = helper.make_graph(
        [helper.make_node(operator, names, ["result"], **attributes)],
        row.workload.name,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in feeds.items()
        ],
        [helper.make_tensor_value_info("result", TensorProto.FLOAT, None)],
        constants,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), settings, providers=["CPUExecutionProvider"]
    )
    return lambda: session.run(None, feeds)[0]


def _openvino_node(workload, nodes, weight):
    import openvino.opset13 as ops

    options = workload.options
    if workload.operator == "grid_sample":
        defaults = {"mode": "bilinear", "padding_mode": "zeros", "align_corners": False}
        return ops.grid_sample(nodes["input"], nodes["grid"], defaults | options)
    if workload.operator == "upsample":
        return ops.interpolate(
            nodes["input"],
            np.int64(result_shape(workload)),
            "linear_onnx",
            "sizes",
            coordinate_transformation_mode=_corner_rule(options),
        )
    return ops.deformable_convolution(
        nodes["input"],
        nodes["offset"],
        ops.constant(weight),
        strides=[options["stride"]] * 2,
        pads_begin=[options["padding"]] * 2,
        pads_end=[options["padding"]] * 2,
        dilations=[1, 1],
        mask=nodes["mask"],
        group=workload.recipe["groups"],
        deformable_group=workload.recipe["offset_groups"],
        bilinear_interpolation_pad=True,
    )


def openvino(row, threads):
    import openvino
    import openvino.opset13 as ops

    arrays, _ = arrays_of(row)
    weight = arrays.pop("weight", None)
    nodes = {name: ops.parameter(a.shape, np.float32, name) for name, a in arrays.items()}
    model = openvino.Model([_openvino_node(row.workload, nodes, weight)], list(nodes.values()))
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()

    def call():
        result = np.empty(result_shape(row.workload), np.float32)
        request.set_output_tensor(openvino.Tensor(result, shared_memory=True))
        request.infer(list(arrays.values()), share_inputs=True, share_outputs=True)
        return result

    return call


def opencv(row, threads):
    import cv2

    cv2.setNumThreads(threads)
    arrays, _ = arrays_of(row)
    frame, grid = arrays["input"][0].transpose(1, 2, 0), arrays["grid"][0]
    remap = partial(cv2.remap, frame, grid, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return lambda: remap().transpose(2, 0, 1)[None]


def scipy(row, threads):
    from scipy.ndimage import map_coordinates

    arrays, _ = arrays_of(row)
    volume, points = arrays["input"][0, 0], np.moveaxis(arrays["grid"][0], -1, 0)[::-1].copy()
    return lambda: map_coordinates(volume, points, order=1, mode="grid-constant")[None, None]
