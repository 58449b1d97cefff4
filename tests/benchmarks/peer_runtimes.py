"""Runtimes and image libraries as contenders: forward only, on the CPU."""

import os
import sys

import numpy as np

from .cases import arrays_of

# Both runtimes report their use to their makers unless told not to.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


def onnxruntime(row, threads):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    operator, inputs, attributes = row.workload.onnx_node(arrays_of(row)[0])
    names = ["" if array is None else name for name, array in inputs.items()]
    feeds = {name: inputs[name] for name in names if name}
    constants = [numpy_helper.from_array(feeds.pop(n), n) for n in row.workload.constants]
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


def openvino(row, threads):
    import openvino
    import openvino.opset13 as ops

    arrays, _ = arrays_of(row)
    fixed = {n: ops.constant(arrays.pop(n)) for n in row.workload.constants if n in arrays}
    nodes = {name: ops.parameter(a.shape, np.float32, name) for name, a in arrays.items()}
    model = openvino.Model([row.workload.openvino_node(ops, nodes | fixed)], list(nodes.values()))
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()

    def call():
        result = np.empty(row.workload.result_shape, np.float32)
        request.set_output_tensor(openvino.Tensor(result, shared_memory=True))
        request.infer(list(arrays.values()), share_inputs=True, share_outputs=True)
        return result

    return call


def opencv(row, threads):
    import cv2

    cv2.setNumThreads(threads)
    return row.workload.opencv(arrays_of(row)[0])


def scipy(row, threads):
    return row.workload.scipy(arrays_of(row)[0])


def pillow(row, threads):
    return row.workload.pillow(arrays_of(row)[0])


def cykooz(row, threads):
    return row.workload.cykooz(arrays_of(row)[0], threads)


def pic_scale(row, threads):
    return row.workload.pic_scale(arrays_of(row)[0], threads)
