"""Deformable layers. Pickles refer to them by this module's name."""

import math
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from pyops._core.options import Ints
from pyops._ops.deform_attention import Shapes
from pyops.torch._arguments import per_axis
from pyops.torch._functions import deform_attention, deform_conv2d, deform_conv3d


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


class DeformAttention(nn.Module):
    """Multi-scale deformable attention.

    It has the arguments of Deformable DETR's original ``MSDeformAttn``, and loads its state dict.

    Parameters
    ----------
    d_model : int
        The channels of queries, input and result.
    n_levels, n_heads, n_points : int
        Each head of a query samples `n_points` points on each level.
    device, dtype
        As for `torch.nn.Linear`.

    Examples
    --------
    >>> import torch, pyops.torch
    >>> layer = pyops.torch.DeformAttention(d_model=32, n_levels=2)
    >>> shapes, pyramid = [(8, 8), (4, 4)], torch.ones(1, 64 + 16, 32)
    >>> layer(torch.ones(1, 10, 32), torch.rand(1, 10, 2, 2), pyramid, shapes).shape
    torch.Size([1, 10, 32])
    """

    def __init__(
        self,
        d_model: int = 256,
        n_levels: int = 4,
        n_heads: int = 8,
        n_points: int = 4,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.d_model, self.n_levels = d_model, n_levels
        self.n_heads, self.n_points = n_heads, n_points
        if min(d_model, n_levels, n_heads, n_points) < 1 or d_model % n_heads:
            raise ValueError(
                "DeformAttention: the sizes must be positive, and d_model a multiple of n_heads, "
                f"got {self.extra_repr()}"
            )

        def linear(outputs: int) -> nn.Linear:
            return nn.Linear(d_model, outputs, device=device, dtype=dtype)

        self.sampling_offsets = linear(n_heads * n_levels * n_points * 2)
        self.attention_weights = linear(n_heads * n_levels * n_points)
        self.value_proj, self.output_proj = linear(d_model), linear(d_model)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start as the paper does: equal weights, and each head's points in a row of their own."""
        for parameter in self.parameters():
            parameter.zero_()
        nn.init.xavier_uniform_(self.value_proj.weight)
        nn.init.xavier_uniform_(self.output_proj.weight)
        angles = torch.arange(self.n_heads) * (2 * math.pi / self.n_heads)
        rays = torch.stack([angles.cos(), angles.sin()], -1)
        steps = rays / rays.abs().amax(-1, keepdim=True)  # from one square of pixels to the next
        offsets = steps[:, None, None] * torch.arange(1, self.n_points + 1)[:, None]
        self.sampling_offsets.bias.view(self.n_heads, self.n_levels, -1, 2).copy_(offsets)

    def forward(
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: Shapes,
        input_level_start_index: Tensor | None = None,
        input_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """Attend to a pyramid.

        Parameters
        ----------
        query : Tensor, (N, Q, d_model)
        reference_points : Tensor, (N, Q, n_levels, 2) or (N, Q, n_levels, 4)
            Points (x, y) or boxes (x, y, width, height), from 0 to 1 across each level.
        input_flatten : Tensor, (N, S, d_model)
            The pixels of the levels, laid end to end.
        input_spatial_shapes : sequence or Tensor, (n_levels, 2)
            The height and width of each level.
        input_level_start_index : Tensor, optional
            Not read, since it follows from the shapes.
        input_padding_mask : Tensor, (N, S), optional
            True for pixels that count as 0.
        """
        if len(input_spatial_shapes) != self.n_levels:
            raise ValueError(
                f"DeformAttention: input_spatial_shapes must have {self.n_levels} levels, "
                f"got {len(input_spatial_shapes)}"
            )
        value = self.value_proj(input_flatten)
        if input_padding_mask is not None:
            value = value.masked_fill(input_padding_mask[..., None], 0)
        # After `unflatten`, the TorchScript exporter to ONNX would take every size as fixed.
        points = (*query.shape[:-1], self.n_heads, self.n_levels, self.n_points)
        offsets = self.sampling_offsets(query).reshape(*points, 2)
        logits = self.attention_weights(query).reshape(points)
        locations = self._locate(reference_points, offsets, input_spatial_shapes)
        heads = value.reshape(*value.shape[:-1], self.n_heads, self.d_model // self.n_heads)
        attended = deform_attention(heads, input_spatial_shapes, locations, logits, softmax=True)
        result: Tensor = self.output_proj(attended)
        return result

    def _locate(self, references: Tensor, offsets: Tensor, shapes: Shapes) -> Tensor:
        """Offsets count a level's pixels from a point, and steps across half of a box."""
        shape = references.shape
        if len(shape) != 4 or shape[2] not in (1, self.n_levels) or shape[3] not in (2, 4):
            raise ValueError(
                "DeformAttention: reference_points must have shape (N, Q, n_levels, 2) or "
                f"(N, Q, n_levels, 4) for {self.n_levels} levels, got {tuple(shape)}"
            )
        centres, boxes = references[:, :, None, :, None].tensor_split([2], -1)
        if shape[3] == 4:
            return centres + offsets * (boxes * (0.5 / self.n_points))
        return centres + offsets / torch.as_tensor(shapes, device=offsets.device).flip(1)[:, None]

    def extra_repr(self) -> str:
        names = ("d_model", "n_levels", "n_heads", "n_points")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
