"""pyops.torch in more than one process."""

import os
import subprocess
import sys

import pytest

from .support import Draw, ops, torch


def test_distributed_training_reaches_the_same_weights(tmp_path):
    from . import training

    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    command = [*torchrun, "--nproc-per-node=2", training.__file__, "5", tmp_path]
    subprocess.run(command, check=True, timeout=600, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    expected, untrained = training.train(5), training.train(0)
    assert not any(torch.allclose(expected[name], untrained[name]) for name in expected)
    for rank in range(2):
        torch.testing.assert_close(
            torch.load(tmp_path / f"{rank}.pt"), expected, atol=1e-12, rtol=0
        )


class Augmented(torch.utils.data.Dataset):
    """Images large enough that the operators start threads."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        torch.set_num_threads(2)  # a worker starts with one
        image = Draw("cpu", torch.float32).image(1, 3, 256, 256).detach()
        flow = torch.full((1, 512, 512, 2), index + 0.5)
        return ops.grid_sample(ops.upsample_bilinear(image, 512), flow, coords="displacement")[0]


@pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(start, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    dataset = Augmented()
    expected = [dataset[0], dataset[1]]  # so the parent's threads exist before the fork
    loader = torch.utils.data.DataLoader(
        dataset, batch_size=None, num_workers=1, multiprocessing_context=start, timeout=600
    )
    torch.testing.assert_close(list(loader), expected, atol=0, rtol=0)
