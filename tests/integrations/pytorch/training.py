"""Trains a deformable layer. Under torchrun, each process calls `enable` and takes its share."""

import sys

import torch
from torch import distributed, nn

import pyops.torch


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.steer = nn.Conv2d(2, 18, 1)
        self.convolve = pyops.torch.DeformConv2d(2, 2, 3, padding=1)

    def forward(self, x):
        x = nn.functional.interpolate(self.convolve(x, self.steer(x)), (9, 9), mode="bilinear")
        return nn.functional.interpolate(x, (6, 7), mode="bilinear")


def train(steps, share=slice(None), wrap=lambda model: model):
    torch.manual_seed(0)
    model = Network().double()
    wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in torch.randn(steps, 4, 2, 6, 7, dtype=torch.float64):
        optimizer.zero_grad()
        nn.functional.mse_loss(wrapped(batch[share]), batch[share].roll(1, -1)).backward()
        optimizer.step()
    return model.state_dict()


if __name__ == "__main__":
    steps, folder = sys.argv[1:]
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    share = slice(rank, None, distributed.get_world_size())
    run = pyops.torch.enable()
    torch.save(train(int(steps), share, nn.parallel.DistributedDataParallel), f"{folder}/{rank}.pt")
    assert run.calls == {"upsample_bilinear": 2 * int(steps)}
    distributed.destroy_process_group()
