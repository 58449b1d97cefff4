"""The operators' schemas, which exported programs hold."""

import copy
import re

import pytest

from pyops._ops.grid_sample import GRID_SAMPLE
from tests.support.backends import peer

from .support import torch

RELEASED = (
    """
pyops::cross(Tensor x, Tensor y, SymInt axis, str backend, bool counted) -> Tensor
pyops::cross_backward(Tensor grad_output, Tensor x, Tensor y, SymInt axis, str backend) -> (Tensor,
    Tensor)
pyops::deform_conv(Tensor input, Tensor offset, Tensor weight, Tensor? bias, Tensor? mask, bool
    masked, SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt? im2col_step, bool
    allow_tf32, bool channels_last, str backend, bool counted) -> Tensor
pyops::deform_conv_backward(Tensor grad_output, Tensor input, Tensor offset, Tensor weight, Tensor?
    bias, Tensor? mask, bool[] needs, SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt?
    im2col_step, bool allow_tf32, bool channels_last, str backend) -> (Tensor, Tensor, Tensor,
    Tensor, Tensor)
pyops::grid_sample(Tensor input, Tensor grid, str mode, str padding_mode, bool align_corners, str
    coords, Scalar fill_value, bool channels_last, str backend, bool counted) -> Tensor
pyops::grid_sample_backward(Tensor grad_output, Tensor input, Tensor grid, bool[] needs, str mode,
    str padding_mode, bool align_corners, str coords, Scalar fill_value, bool channels_last, str
    backend) -> (Tensor, Tensor)
pyops::max_pool(Tensor input, bool with_indices, SymInt[] kernel_size, SymInt[] stride, SymInt[]
    padding, SymInt[] dilation, bool ceil_mode, bool channels_last, str backend) -> (Tensor, Tensor)
pyops::max_pool_backward(Tensor grad_output, Tensor indices, SymInt[] input_shape, SymInt[]
    kernel_size, SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool ceil_mode, bool
    channels_last, str backend) -> Tensor
pyops::max_unpool(Tensor input, Tensor indices, SymInt[] kernel_size, SymInt[] stride, SymInt[]
    padding, SymInt[]? output_size, bool check_indices, bool channels_last, str backend, bool
    counted) -> Tensor
pyops::max_unpool_backward(Tensor grad_output, Tensor indices, SymInt dims, str backend) -> Tensor
pyops::upsample(Tensor input, SymInt[]? size, SymInt dims, float[]? scale_factor, float[]? scales,
    bool align_corners, str backend, bool channels_last, bool counted) -> Tensor
pyops::upsample_backward(Tensor grad_output, SymInt[] input_shape, SymInt dims, float[]?
    scale_factor, float[]? scales, bool align_corners, str backend, bool channels_last) -> Tensor
""".replace("\n    ", " ")
    .strip()
    .splitlines()
)


@pytest.mark.parametrize("text", RELEASED, ids=lambda text: text.partition("(")[0])
def test_a_released_schema_gains_only_arguments_with_defaults(text):
    name = text.partition("(")[0].removeprefix("pyops::")
    schema = str(getattr(torch.ops.pyops, name).default._schema)
    assert re.sub(r"(, \S+ \w+=None)+\) ->", ") ->", schema) == text


def test_a_new_pass_gets_its_schema_from_its_record():
    step = copy.copy(GRID_SAMPLE.backward)
    step.name = "new_backward"
    schema = peer("pyops.torch._schema").Schema(step)
    arguments = {a.name: a for a in torch._C.parse_schema(schema.text).arguments}
    assert str(arguments["mode"].type) == "Optional[str]" and "deterministic" not in arguments

    tensors = {name: torch.empty(0) for name in step.arguments}
    options = {"mode": "nearest", "channels_last": False, "backend": "cpu", "counted": False}
    unpacked = schema.unpack(schema.pack(tensors, options, ["grid"]))
    assert unpacked[0] == tensors and unpacked[2] == ("grid",)
    assert unpacked[1].items() >= (options | {"coords": None}).items()
