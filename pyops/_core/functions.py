"""The differentiable functions, written once for every framework.

Each names its arguments and hands them to its operator. A framework subclasses `Functions`, fills
in what `Framework` leaves open, and exports the methods of one instance.
"""

from collections.abc import Sequence
from typing import Any, cast

from pyops._core.framework import Framework, T
from pyops._core.options import Floats, Ints, fill_options
from pyops._ops.cross import CROSS
from pyops._ops.deform_attention import DEFORM_ATTENTION, Shapes, flat_shapes
from pyops._ops.deform_conv import DEFORM_CONV
from pyops._ops.grid_sample import GRID_SAMPLE
from pyops._ops.max_unpool import MAX_UNPOOL
from pyops._ops.resize import RESIZE
from pyops._ops.splat import SPLAT
from pyops._ops.spline_filter import SPLINE_FILTER
from pyops._ops.upsample import UPSAMPLE
from pyops._ops.warp import WARP


class Functions(Framework[T]):
    def grid_sample(
        self,
        input: T,
        grid: T,
        mode: str = "bilinear",
        padding_mode: str = "zeros",
        align_corners: bool = False,
        *,
        coords: str = "normalized",
        fill_value: Floats = 0,
        ties: str = "even",
        order: int = 3,
        prefilter: bool = True,
        backend: str | None = None,
    ) -> T:
        """Sample an image or a volume at the points of a grid, differentiably.

        Parameters and result are those of `pyops.grid_sample`.
        """
        options = {
            "mode": mode,
            "padding_mode": padding_mode,
            "align_corners": align_corners,
            "coords": coords,
            "ties": ties,
            "order": order,
            "prefilter": prefilter,
            **fill_options(fill_value),
        }
        return self._output(GRID_SAMPLE, {"input": input, "grid": grid}, options, backend)

    def warp(
        self,
        input: T,
        matrix: T,
        size: Ints | None = None,
        mode: str = "bilinear",
        padding_mode: str = "constant",
        align_corners: bool = False,
        *,
        coords: str = "pixel",
        fill_value: Floats = 0,
        ties: str = "up",
        layout: str | None = None,
        order: int = 3,
        prefilter: bool = True,
        backend: str | None = None,
    ) -> T:
        """Apply an affine or projective transform to an image or a volume, differentiably.

        Parameters and result are those of `pyops.warp`.
        """
        options = {
            "size": size,
            "mode": mode,
            "padding_mode": padding_mode,
            "align_corners": align_corners,
            "coords": coords,
            "ties": ties,
            "layout": layout,
            "order": order,
            "prefilter": prefilter,
            **fill_options(fill_value),
        }
        return self._output(WARP, {"input": input, "matrix": matrix}, options, backend)

    def splat(
        self,
        input: T,
        grid: T,
        size: Ints | None = None,
        mode: str = "bilinear",
        padding_mode: str = "zeros",
        align_corners: bool = False,
        *,
        coords: str = "normalized",
        backend: str | None = None,
    ) -> T:
        """Add each pixel of an image or a volume to a new one at its point, differentiably.

        Parameters and result are those of `pyops.splat`.
        """
        options = {
            "size": size,
            "mode": mode,
            "padding_mode": padding_mode,
            "align_corners": align_corners,
            "coords": coords,
        }
        return self._output(SPLAT, {"input": input, "grid": grid}, options, backend)

    def deform_attention(
        self,
        value: T,
        shapes: Shapes,
        locations: T,
        weights: T,
        *,
        points: Sequence[int] | None = None,
        mode: str = "bilinear",
        softmax: bool = False,
        backend: str | None = None,
    ) -> T:
        """Sum weighted samples of a feature pyramid for each head of each query, differentiably.

        Parameters and result are those of `pyops.deform_attention`. Give `shapes` as a list of
        pairs where you can: an array is read back, which waits for its device.
        """
        arrays = {"value": value, "locations": locations, "weights": weights}
        levels = flat_shapes("deform_attention", shapes)
        options = {"shapes": levels, "points": points, "mode": mode, "softmax": softmax}
        return self._output(DEFORM_ATTENTION, arrays, options, backend)

    def deform_conv2d(
        self,
        input: T,
        offset: T,
        weight: T,
        bias: T | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        mask: T | None = None,
        *,
        im2col_step: int | None = None,
        allow_tf32: bool = False,
        backend: str | None = None,
    ) -> T:
        """Convolve an image with a kernel whose taps are moved by offsets, differentiably.

        Parameters and result are those of `pyops.deform_conv2d`.
        """
        arrays = {"input": input, "offset": offset, "weight": weight, "bias": bias, "mask": mask}
        options = {
            "dims": 2,
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
            "im2col_step": im2col_step,
            "allow_tf32": allow_tf32,
        }
        return self._output(DEFORM_CONV, arrays, options, backend)

    def deform_conv3d(
        self,
        input: T,
        offset: T,
        weight: T,
        bias: T | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        mask: T | None = None,
        *,
        im2col_step: int | None = None,
        allow_tf32: bool = False,
        backend: str | None = None,
    ) -> T:
        """Convolve a volume with a kernel whose taps are moved by offsets, differentiably.

        Parameters and result are those of `pyops.deform_conv3d`.
        """
        arrays = {"input": input, "offset": offset, "weight": weight, "bias": bias, "mask": mask}
        options = {
            "dims": 3,
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
            "im2col_step": im2col_step,
            "allow_tf32": allow_tf32,
        }
        return self._output(DEFORM_CONV, arrays, options, backend)

    def resize(
        self,
        input: T,
        size: Ints | None = None,
        scale_factor: Floats | None = None,
        mode: str = "bilinear",
        align_corners: bool = False,
        *,
        antialias: bool = True,
        layout: str | None = None,
        order: int = 3,
        prefilter: bool = True,
        backend: str | None = None,
    ) -> T:
        """Resize signals, images or volumes, differentiably.

        Parameters and result are those of `pyops.resize`. Unlike in PyTorch's
        ``interpolate``, the default is linear and antialiased.
        """
        options = {
            "size": size,
            "scale_factor": scale_factor,
            "mode": mode,
            "align_corners": align_corners,
            "antialias": antialias,
            "layout": layout,
            "order": order,
            "prefilter": prefilter,
        }
        return self._output(RESIZE, {"input": input}, options, backend)

    def spline_filter(
        self,
        input: T,
        order: int = 3,
        padding_mode: str = "reflection",
        align_corners: bool = False,
        *,
        axes: Sequence[int] | None = None,
        backend: str | None = None,
    ) -> T:
        """Compute the coefficients of an image's B-spline, differentiably.

        Parameters and result are those of `pyops.spline_filter`.
        """
        # A framework expects a result of its argument's type, so integers become floats here.
        if "int" in str(getattr(input, "dtype", None)):
            input = cast(Any, input) * 1.0
        options = {
            "order": order,
            "padding_mode": padding_mode,
            "align_corners": align_corners,
            "axes": axes,
        }
        return self._output(SPLINE_FILTER, {"input": input}, options, backend)

    def upsample_bilinear(
        self,
        input: T,
        size: Ints | None = None,
        scale_factor: Floats | None = None,
        align_corners: bool = True,
        *,
        scales: Floats | None = None,
        backend: str | None = None,
    ) -> T:
        """Resize an image by bilinear interpolation, differentiably.

        Parameters and result are those of `pyops.upsample_bilinear`. Unlike in PyTorch's
        ``interpolate``, `align_corners` is true by default.
        """
        options = {
            "dims": 2,
            "size": size,
            "scale_factor": scale_factor,
            "scales": scales,
            "align_corners": align_corners,
        }
        return self._output(UPSAMPLE, {"input": input}, options, backend)

    def upsample_trilinear(
        self,
        input: T,
        size: Ints | None = None,
        scale_factor: Floats | None = None,
        align_corners: bool = True,
        *,
        scales: Floats | None = None,
        backend: str | None = None,
    ) -> T:
        """Resize a volume by trilinear interpolation, differentiably.

        Parameters and result are those of `pyops.upsample_trilinear`. Unlike in PyTorch's
        ``interpolate``, `align_corners` is true by default.
        """
        options = {
            "dims": 3,
            "size": size,
            "scale_factor": scale_factor,
            "scales": scales,
            "align_corners": align_corners,
        }
        return self._output(UPSAMPLE, {"input": input}, options, backend)

    def max_pool2d(
        self,
        input: T,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        *,
        backend: str | None = None,
    ) -> Any:
        """Take the maximum of each window of an image, differentiably.

        Parameters and results are those of `pyops.max_pool2d`.
        """
        options = {
            "dims": 2,
            "kernel_size": kernel_size,
            "stride": kernel_size if stride is None else stride,
            "padding": padding,
            "dilation": dilation,
            "ceil_mode": ceil_mode,
        }
        return self._pool(input, options, return_indices, backend)

    def max_pool3d(
        self,
        input: T,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        *,
        backend: str | None = None,
    ) -> Any:
        """Take the maximum of each window of a volume, differentiably.

        Parameters and results are those of `pyops.max_pool3d`.
        """
        options = {
            "dims": 3,
            "kernel_size": kernel_size,
            "stride": kernel_size if stride is None else stride,
            "padding": padding,
            "dilation": dilation,
            "ceil_mode": ceil_mode,
        }
        return self._pool(input, options, return_indices, backend)

    def max_unpool2d(
        self,
        input: T,
        indices: T,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        output_size: Sequence[int] | None = None,
        *,
        check_indices: bool = True,
        backend: str | None = None,
    ) -> T:
        """Put pooled values back where they came from in an image of zeros, differentiably.

        Parameters and result are those of `pyops.max_unpool2d`.
        """
        options = {
            "dims": 2,
            "kernel_size": kernel_size,
            "stride": kernel_size if stride is None else stride,
            "padding": padding,
            "output_size": output_size,
            "check_indices": check_indices,
        }
        return self._output(MAX_UNPOOL, {"input": input, "indices": indices}, options, backend)

    def max_unpool3d(
        self,
        input: T,
        indices: T,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        output_size: Sequence[int] | None = None,
        *,
        check_indices: bool = True,
        backend: str | None = None,
    ) -> T:
        """Put pooled values back where they came from in a volume of zeros, differentiably.

        Parameters and result are those of `pyops.max_unpool3d`.
        """
        options = {
            "dims": 3,
            "kernel_size": kernel_size,
            "stride": kernel_size if stride is None else stride,
            "padding": padding,
            "output_size": output_size,
            "check_indices": check_indices,
        }
        return self._output(MAX_UNPOOL, {"input": input, "indices": indices}, options, backend)

    def cross(self, x: T, y: T, axis: int | None = -1, *, backend: str | None = None) -> T:
        """Return the cross product of two arrays of 3-vectors, differentiably.

        Parameters and result are those of `pyops.cross`. Types promote by the framework's rules.
        """
        x, y, axis = self._aligned(*self._promoted(x, y), axis)
        return self._output(CROSS, {"x": x, "y": y}, {"axis": axis}, backend)
