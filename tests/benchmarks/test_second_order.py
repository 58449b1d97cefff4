"""A training step that differentiates a gradient, and splatting, beside PyTorch."""

from functools import lru_cache

from .timing import stopwatch

PLANES, CHANNELS, SIDE, HIDDEN = ([0, 1], [0, 2], [1, 2]), 32, 256, 64
POINTS = {"cpu": 2**16, "cuda": 2**20}
# Frames with a weight beside their colours, and a network's features.
SPLATS = {"splat_frame": (1, 4, 1080, 1920), "splat_features": (2, 32, 270, 480)}


def pytest_generate_tests(metafunc):
    option = metafunc.config.option
    devices = option.devices if "jobs" in option.suites else []
    metafunc.parametrize("device", devices)
    metafunc.parametrize("contender", ["pyops", "torch"])
    if "workload" in metafunc.fixturenames:
        metafunc.parametrize("workload", SPLATS)


def _taps(position, height, width):
    """Yield the pixel and the weight of each bilinear tap, where outside the weight is 0."""
    corner = position.floor()
    (x, y), (right, below) = corner.long().unbind(-1), (position - corner).unbind(-1)
    for row, vertical in ((y, 1 - below), (y + 1, below)):
        for column, horizontal in ((x, 1 - right), (x + 1, right)):
            inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
            yield (row * width + column) * inside, vertical * horizontal * inside


def _sample_by_indexing(planes, grid):
    """What projects write where PyTorch's grid_sample has no second derivative."""
    taps = _taps((grid[:, 0] + 1) * (SIDE / 2) - 0.5, SIDE, SIDE)
    rows = planes.flatten(2)
    return sum(
        rows.gather(2, pixel[:, None].expand(-1, CHANNELS, -1)) * weight[:, None]
        for pixel, weight in taps
    )[:, :, None]


def _eikonal_step(sample, device):
    """Return a step of a signed distance field whose gradient is to have a length of 1."""
    import torch

    torch.manual_seed(0)
    planes = (0.01 * torch.randn(3, CHANNELS, SIDE, SIDE, device=device)).requires_grad_()
    layers = torch.nn.Linear(CHANNELS, HIDDEN), torch.nn.Softplus(), torch.nn.Linear(HIDDEN, 1)
    decoder = torch.nn.Sequential(*layers).to(device)
    points = (2 * torch.rand(POINTS[device], 3, device=device) - 1).requires_grad_()
    axes = torch.tensor(PLANES, device=device)

    def step():
        grid = points[:, axes].transpose(0, 1)[:, None]
        distance = decoder(sample(planes, grid).sum(0)[:, 0].T)
        (normal,) = torch.autograd.grad(distance.sum(), points, create_graph=True)
        loss = distance.abs().mean() + 0.1 * (normal.norm(dim=-1) - 1).square().mean()
        return torch.autograd.grad(loss, [planes, *decoder.parameters()])[0]

    return step


@lru_cache(maxsize=1)
def _eikonal_times(device):
    import torch

    import pyops.torch

    def stock(planes, grid):
        return torch.nn.functional.grid_sample(planes, grid, align_corners=False)

    theirs = stock if device == "cpu" and torch.__version__ >= (2, 14) else _sample_by_indexing
    samplers = {"pyops": pyops.torch.grid_sample, "torch": theirs}
    return _compare({name: _eikonal_step(s, device) for name, s in samplers.items()}, device)


def _splat_by_index_add(frames, flow):
    import torch

    batch, channels, height, width = frames.shape
    own = torch.meshgrid(
        *(torch.arange(n, device=flow.device) for n in (width, height)), indexing="xy"
    )
    result = frames.new_zeros(batch, channels, height * width)
    for pixel, weight in _taps(flow + torch.stack(own, -1), height, width):
        for n in range(batch):
            result[n].index_add_(1, pixel[n].flatten(), (frames[n] * weight[n]).flatten(1))
    return result.view_as(frames)


@lru_cache(maxsize=len(SPLATS))
def _splat_times(workload, device):
    import torch

    import pyops.torch

    torch.manual_seed(0)
    batch, _, *size = shape = SPLATS[workload]
    frames, coarse = torch.rand(shape, device=device), torch.randn(batch, 2, 9, 16, device=device)
    flow = (
        torch.nn.functional.interpolate(8 * coarse, size, mode="bicubic")
        .movedim(1, -1)
        .contiguous()
    )
    calls = {
        "pyops": lambda: pyops.torch.splat(frames, flow, coords="displacement"),
        "torch": lambda: _splat_by_index_add(frames, flow),
    }
    return _compare(calls, device)


def _compare(calls, device):
    """Time each contender, once they agree."""
    ours, theirs = (call() for call in calls.values())
    assert (ours - theirs).norm() < 1e-2 * theirs.norm()
    return {name: stopwatch(device).samples(call, 0.3) for name, call in calls.items()}


def _facts(operator, workload, direction, device):
    names = {"operator": operator, "workload": workload, "direction": direction, "device": device}
    return {"row": f"{workload}-{direction}-{device}", "suite": "jobs", **names}


def test_eikonal_step(device, contender, record):
    facts = _facts("second derivatives", "triplane_eikonal", "backward", device)
    record(_eikonal_times(device)[contender], contender=contender, **facts)


def test_splat(workload, device, contender, record):
    facts = _facts("splat", workload, "forward", device)
    record(_splat_times(workload, device)[contender], contender=contender, **facts)
