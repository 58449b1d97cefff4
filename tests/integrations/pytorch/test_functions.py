"""The values of pyops.torch's functions, and the way to their kernels."""

import pytest

import pyops
from tests.integrations.cases import CASES, on_each_case, on_each_function

from .support import Draw, Spy, assert_close, bind, gradients, on_each_device, ops, pass_of, torch


@on_each_device
@on_each_case
def test_values_are_the_plain_functions(case, device):
    call, tensors = bind(case, device)
    arrays = {name: tensor.detach().numpy() for name, tensor in case.draw(Draw()).items()}
    assert_close(call(*tensors).cpu(), torch.from_numpy(case.expected(arrays)))


@on_each_device
@on_each_case
@pytest.mark.parametrize("channels_last", [False, True])
def test_eager_calls_equal_the_custom_operators(case, device, channels_last):
    call, tensors = bind(case, device, torch.float64, channels_last)
    direct = call(*tensors)
    with torch.overrides.BaseTorchFunctionMode():  # any mode gets to see the custom operator
        dispatched = call(*tensors)
    assert_close(direct, dispatched, check_stride=True)
    assert_close(gradients(direct, tensors), gradients(dispatched, tensors), check_stride=True)


@on_each_function
def test_eager_calls_go_around_the_dispatcher(case, monkeypatch):
    call, tensors = bind(case)
    expected = call(*tensors)
    monkeypatch.delattr("pyops.torch._schema.Schema.pack")
    assert_close(gradients(call(*tensors), tensors), gradients(expected, tensors))
    assert_close(call(*(tensor.detach() for tensor in tensors)), expected)


def test_the_profiler_sees_the_operators():
    call, tensors = bind(CASES["sample"])
    with torch.autograd.profiler.profile() as profile:
        gradients(call(*tensors), tensors)
    names = {event.name for event in profile.function_events}
    assert names >= {"pyops::grid_sample", "pyops::grid_sample_backward"}


@pytest.mark.parametrize("name", ["sample", "deform", "upsample_volume", "pool", "unpool"])
def test_channels_last_is_kept(name):
    call, tensors = bind(CASES[name], "cpu", torch.float32, True)
    assert call(*tensors).stride(1) == 1


@on_each_device
@on_each_function
def test_arguments_are_not_copied(case, device):
    call, tensors = bind(case, device)
    with torch.autograd.profiler.profile() as profile:
        call(*tensors)
    names = {event.name for event in profile.function_events}
    assert f"_pyops::{pass_of(case.function)}" in names
    assert not names & {"aten::copy_", "aten::clone"}


@pytest.mark.parametrize("name", ["sample", "deform", "upsample", "pool", "unpool", "cross"])
def test_the_card_and_its_report(name):
    call, tensors = bind(CASES[name], "cpu", torch.float32)
    expected = call(*tensors)
    with pyops.xpu.device() as card, pyops.use_backend("xpu"):
        result = call(*tensors)
        launches = len(card.report().events)
        grads = gradients(result, tensors)
    assert 0 < launches < len(card.report().events)
    assert_close((result, grads), (expected, gradients(expected, tensors)), atol=1e-4, rtol=1e-4)


def test_the_instruction_set_is_read_at_each_call(monkeypatch):
    call, tensors = bind(CASES["sample"])
    call(*tensors)
    monkeypatch.setenv("PYOPS_CPU_ISA", "abacus")
    with pytest.raises(ValueError, match="abacus"):
        call(*tensors)


def test_the_sign_of_a_zero_fill_is_kept():
    image, grid = torch.ones(1, 1, 1, 1), torch.full((1, 1, 1, 2), 9.0)
    fills = [ops.grid_sample(image, grid, "nearest", "constant", fill_value=f) for f in (0.0, -0.0)]
    assert [fill.signbit().item() for fill in fills] == [False, True]


@on_each_function
def test_backward_runs_on_the_backend_of_its_forward(case, monkeypatch):
    call, tensors = bind(case)
    spy = Spy(monkeypatch, f"{pass_of(case.function)}_backward")
    with pyops.use_backend("cpu"):
        result = call(*tensors)
    monkeypatch.setenv("PYOPS_BACKEND", "cuda")
    gradients(result, tensors)
    assert spy.option("backend") == ["cpu"]


@on_each_device
@pytest.mark.parametrize("name", ["sample", "deform"])
def test_deterministic_algorithms_are_followed(name, device, monkeypatch, request):
    call, tensors = bind(CASES[name], device, torch.float32)
    spy = Spy(monkeypatch, f"{pass_of(CASES[name].function)}_backward")
    usual = gradients(call(*tensors), tensors)
    request.getfixturevalue("deterministic")
    assert_close(gradients(call(*tensors), tensors), usual)
    assert spy.option("deterministic") == [False, True]


@on_each_device
@pytest.mark.parametrize("name", ["sample", "upsample", "pool", "pool_volume", "unpool"])
def test_autocast_gives_pytorchs_types(name, device):
    case, functional = CASES[name], torch.nn.functional
    call, tensors = bind(case, device, torch.bfloat16 if device == "cpu" else torch.float16)
    options = case.options | ({"align_corners": False} if name == "sample" else {})
    with torch.autocast(device):
        if name == "upsample":
            expected = functional.interpolate(*tensors, mode="bilinear", **options)
        else:
            expected = getattr(functional, case.function)(*tensors, **options)
        result = call(*tensors)
    assert result.dtype == expected.dtype
    assert {grad.dtype for grad in gradients(result, tensors)} == {tensors[0].dtype}


def test_integer_labels_are_sampled_exactly():
    labels, fill = torch.tensor([[[[2**60 + 1, 5]]]]), 2**60 + 3
    grid = torch.tensor([[[[0.0, 0.0], [9.0, 0.0]]]], requires_grad=True)
    result = ops.grid_sample(labels, grid, "nearest", "constant", coords="pixel", fill_value=fill)
    assert result.flatten().tolist() == [2**60 + 1, fill]
