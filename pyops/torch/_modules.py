"""Deformable convolution layers."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from pyops._core.options import Ints
from pyops.torch._arguments import per_axis
from pyops.torch._functions import deform_conv2d, deform_conv3d


class _DeformConv(nn.Module):
    _dims: ClassVar[int]
    _function: ClassVar[Callable[..., Tensor]]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        layer = type(self).__name__
        if (
            min(in_channels, out_channels, groups) < 1
            or in_channels % groups
            or out_channels % groups
        ):
            raise ValueError(
                f"{layer}: in_channels and out_channels must be positive multiples of groups, "
                f"got {in_channels}, {out_channels} and {groups}"
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis(layer, "kernel_size", kernel_size, self._dims)
        self.stride = per_axis(layer, "stride", stride, self._dims)
        self.padding = per_axis(layer, "padding", padding, self._dims)
        self.dilation = per_axis(layer, "dilation", dilation, self._dims)
        if min(self.kernel_size) < 1:
            raise ValueError(f"{layer}: kernel_size must be positive, got {kernel_size}")

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight = parameter(out_channels, in_channels // groups, *self.kernel_size)
        self.bias = parameter(out_channels) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters from the distribution that PyTorch's convolutions use."""
        bound = self.weight.shape[1:].numel() ** -0.5
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        """Convolve `input`, with taps moved by `offset` and scaled by `mask`."""
        window = (self.stride, self.padding, self.dilation)
        return type(self)._function(input, offset, self.weight, self.bias, *window, mask)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}, dilation={self.dilation}, "
            f"groups={self.groups}, bias={self.bias is not None}"
        )


class DeformConv2d(_DeformConv):
    """A deformable convolution layer. It loads the state dict of `torchvision.ops.DeformConv2d`.

    Parameters
    ----------
    in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, device, dtype
        As for `torch.nn.Conv2d`.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> layer = pyops.torch.DeformConv2d(4, 8, kernel_size=3, padding=1)
    >>> layer(torch.ones(1, 4, 5, 5), offset=torch.zeros(1, 2 * 9, 5, 5)).shape
    torch.Size([1, 8, 5, 5])
    """

    _dims = 2
    _function = deform_conv2d


class DeformConv3d(_DeformConv):
    """A deformable convolution layer for volumes.

    Parameters
    ----------
    in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, device, dtype
        As for `torch.nn.Conv3d`.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> layer = pyops.torch.DeformConv3d(4, 8, kernel_size=3, padding=1)
    >>> layer(torch.ones(1, 4, 5, 5, 5), offset=torch.zeros(1, 3 * 27, 5, 5, 5)).shape
    torch.Size([1, 8, 5, 5, 5])
    """

    _dims = 3
    _function = deform_conv3d
