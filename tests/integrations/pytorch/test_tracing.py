"""The custom operators of pyops.torch, under torch.compile, torch.export and torch.jit.trace."""

import itertools

import pytest

from tests.integrations.cases import CASES, on_each_case, on_each_function

from .support import (
    Draw,
    assert_close,
    bind,
    gradients,
    needs_cuda,
    on_each_device,
    ops,
    torch,
)


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_the_shape_rule_of_pooling(ceil_mode):
    for n, kernel, stride, padding, dilation in itertools.product(
        (5, 6), (2, 3), (1, 2, 4), (0, 1), (1, 2)
    ):
        image, window = torch.ones(1, n, n), (kernel, stride, padding, dilation, ceil_mode)
        assert (
            ops.max_pool2d(image.to("meta"), *window).shape == ops.max_pool2d(image, *window).shape
        )


def operator_calls(call, tensors):
    """Return the custom operators that a forward and a backward pass call, with their arguments."""
    calls = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "pyops":
                calls.append((operator, args))
            return operator(*args, **(kwargs or {}))

    with Recorder():
        gradients(call(*tensors), tensors)
    (forward, forward_args), (backward, backward_args) = calls

    def leaves(args, trainable):
        return tuple(
            a.detach().requires_grad_(trainable and a.is_floating_point())
            if torch.is_tensor(a)
            else a
            for a in args
        )

    return (forward, leaves(forward_args, True)), (backward, leaves(backward_args, False))


@on_each_device
@on_each_function
def test_opcheck(case, device):
    for operator, arguments in operator_calls(*bind(case, device)):
        torch.library.opcheck(operator, arguments)


@on_each_device
@on_each_case
@pytest.mark.parametrize("channels_last", [False, True])
def test_fake_kernels_know_shapes_and_strides(case, device, channels_last):
    for operator, arguments in operator_calls(*bind(case, device, torch.float32, channels_last)):
        torch.library.opcheck(operator, arguments, test_utils="test_faketensor")


@on_each_function
def test_tensors_without_memory(case):
    call, tensors = bind(case)
    result = call(*tensors)
    assert call(*(tensor.to("meta") for tensor in tensors)).shape == result.shape
    zeros = torch._efficientzerotensor(result.shape, dtype=result.dtype)
    assert not torch.autograd.grad(result, tensors[0], zeros)[0].any()


class EveryFunction(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.flat, self.solid = ops.DeformConv2d(3, 3, 1), ops.DeformConv3d(3, 3, 1)

    def forward(self, x):
        flow = x[:, :2]
        x = ops.grid_sample(x, flow.permute(0, 2, 3, 1), coords="displacement")
        x = ops.cross(x, self.flat(x, flow), axis=1)
        x = ops.max_unpool2d(*ops.max_pool2d(x, 2, return_indices=True), 2)
        x = ops.upsample_bilinear(x, scale_factor=1.5).unsqueeze(2)
        x = ops.upsample_trilinear(x, (2, *x.shape[3:]))
        return ops.max_unpool3d(*ops.max_pool3d(self.solid(x, x), 2, return_indices=True), 2)


def model_and_image(device, *size):
    torch.manual_seed(0)
    return EveryFunction().to(device, torch.float64), Draw(device).image(2, 3, *size)


@on_each_device
def test_compile_has_no_graph_break(device):
    model, image = model_and_image(device, 8, 12)
    compiled, leaves = torch.compile(model, fullgraph=True), [image, *model.parameters()]
    actual, expected = compiled(image), model(image)
    assert_close(actual, expected, check_stride=True)
    assert_close(gradients(actual, leaves), gradients(expected, leaves))


def test_compile_with_dynamic_shapes():
    model, image = model_and_image("cpu", 8, 12)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(compiled(image), model(image))
    larger = Draw().image(2, 3, 12, 16)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(gradients(compiled(larger), [larger]), gradients(model(larger), [larger]))


@on_each_device
def test_export(device):
    model, image = model_and_image(device, 8, 12)
    program = torch.export.export(model, (image.detach(),))
    assert "pyops.deform_conv" in str(program.graph)
    assert_close(gradients(program.module()(image), [image]), gradients(model(image), [image]))


class Filled(torch.nn.Module):
    def __init__(self, fill):
        super().__init__()
        self.fill = fill

    def forward(self, image):
        return ops.warp(image, torch.eye(2, 3) + 0.5, fill_value=self.fill)


def test_compile_with_a_symbolic_fill():
    model, image = Filled(0.5), Draw().image(2, 3, 4, 5)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for model.fill in 0.5, 0.75:
        assert_close(compiled(image), model(image))


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("fill", [(0, 0.5, 1), (124, 116, 104)])
def test_a_fill_for_each_channel_is_saved(fill, tmp_path):
    model, image = Filled(fill), Draw().image(2, 3, 4, 5).detach()
    torch.export.save(torch.export.export(model, (image,)), tmp_path / "model.pt2")
    assert_close(torch.export.load(tmp_path / "model.pt2").module()(image), model(image))
    with pytest.raises(NotImplementedError, match="fill_value for each channel"):
        torch.jit.trace(model, image)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_jit_trace_of_attention():
    def attend(value, locations, weights):
        return ops.deform_attention(value, [(2, 3)], locations, weights)

    draw, shapes = Draw(), [(2, 6, 2, 3), (2, 5, 2, 1, 4, 2), (2, 5, 2, 1, 4)]
    first, second = ([draw.uniform(*shape) for shape in shapes] for _ in range(2))
    assert_close(torch.jit.trace(attend, first)(*second), attend(*second))


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_jit_trace_does_not_fix_a_size_in_silence():
    a, b = torch.rand(1, 1, 2, 2), torch.ones(1, 1, 3, 4)
    with pytest.raises(NotImplementedError, match="would fix size"):
        torch.jit.trace(lambda a, b: ops.upsample_bilinear(a, b.shape[2:]), (a, b))
    traced = torch.jit.trace(
        lambda a: ops.max_pool2d(ops.upsample_bilinear(a, scale_factor=2), 2), a
    )
    expected = ops.max_pool2d(ops.upsample_bilinear(b.requires_grad_(), scale_factor=2), 2)
    assert_close((traced(b), gradients(traced(b), [b])), (expected, gradients(expected, [b])))


@needs_cuda
def test_cuda_graph_capture():
    call, tensors = bind(CASES["deform"], "cuda", torch.float32)
    with torch.no_grad():
        expected, graph = call(*tensors), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = call(*tensors)
    graph.replay()
    assert_close(result, expected)
