"""The schema of a pass's `pyops::` operator, and the way between its positions and names.

Besides the pass's tensors and options, an operator may take:

- `needs`, a flag for each of several results. One that is not needed comes back empty;
- `channels_last`, the layout of the images among its results, so that a fake kernel knows it;
- `backend`, as it was settled when the call was traced;
- `counted`, whether the open `accelerate` blocks count the call.
"""

from collections.abc import Collection, Sequence
from typing import Any

from pyops._core.record import Arrays, Options, Pass
from pyops._library import lib
from pyops.torch._arguments import KINDS

# What follows the tensors in the schemas that exported programs hold. It must not change or move.
# A pass's other options are appended with a default, and a pass that is not listed gets _USUAL.
# Two names are found only here: `with_indices` says whether the indices are needed, and `masked`
# whether the mask is a real one, as opposed to torchvision's placeholder.
_STORED = {
    "cross": "SymInt axis, str backend, bool counted",
    "cross_backward": "SymInt axis, str backend",
    "deform_conv": "bool masked, SymInt[] stride, SymInt[] padding, SymInt[] dilation, "
    "SymInt? im2col_step, bool allow_tf32, bool channels_last, str backend, bool counted",
    "deform_conv_backward": "bool[] needs, SymInt[] stride, SymInt[] padding, SymInt[] dilation, "
    "SymInt? im2col_step, bool allow_tf32, bool channels_last, str backend",
    "grid_sample": "str mode, str padding_mode, bool align_corners, str coords, Scalar fill_value, "
    "bool channels_last, str backend, bool counted",
    "grid_sample_backward": "bool[] needs, str mode, str padding_mode, bool align_corners, "
    "str coords, Scalar fill_value, bool channels_last, str backend",
    "max_pool": "bool with_indices, SymInt[] kernel_size, SymInt[] stride, SymInt[] padding, "
    "SymInt[] dilation, bool ceil_mode, bool channels_last, str backend",
    "max_pool_backward": "SymInt[] input_shape, SymInt[] kernel_size, SymInt[] stride, "
    "SymInt[] padding, SymInt[] dilation, bool ceil_mode, bool channels_last, str backend",
    "max_unpool": "SymInt[] kernel_size, SymInt[] stride, SymInt[] padding, SymInt[]? output_size, "
    "bool check_indices, bool channels_last, str backend, bool counted",
    "max_unpool_backward": "SymInt dims, str backend",
    "upsample": "SymInt[]? size, SymInt dims, float[]? scale_factor, float[]? scales, "
    "bool align_corners, str backend, bool channels_last, bool counted",
    "upsample_backward": "SymInt[] input_shape, SymInt dims, float[]? scale_factor, "
    "float[]? scales, bool align_corners, str backend, bool channels_last",
}
_USUAL = "bool[] needs, bool channels_last, str backend, bool counted"


class Schema:
    def __init__(self, step: Pass) -> None:
        self._arguments, self._results = step.arguments, step.results
        fields = [f"Tensor{'?' * (name in step.optional)} {name}" for name in step.arguments]
        fields += _STORED.get(step.name, _USUAL).split(", ")
        if len(step.results) == 1:  # It is always needed, and torch.jit.trace refuses such a list.
            fields = [field for field in fields if field != "bool[] needs"]
        self.names = [field.split()[1] for field in fields]

        # Three options need no place. `dims` is the length of a list that is always there,
        # `deterministic` is PyTorch's flag, and a backward pass can trust its indices.
        per_axis = [p.name for p in step.parameters if p.kind == lib.PYOPS_KIND_AXIS_INTEGERS]
        self._per_axis = next((name for name in per_axis if f"SymInt[] {name}" in fields), None)
        implied = {"deterministic", *["dims"] * bool(self._per_axis)}
        self._fixed = {"check_indices": False} if step.suffix else {}
        for p in step.parameters:
            if p.name not in (*self.names, *implied, *self._fixed):
                fields.append(f"{KINDS[p.kind][0]}? {p.name}=None")
                self.names.append(p.name)
        results = ", ".join(["Tensor"] * len(step.results))
        self.text = f"{step.name}({', '.join(fields)}) -> ({results})"

    def pack(self, tensors: Arrays, options: Options, needs: Collection[str]) -> list[Any]:
        values = {
            "masked": tensors.get("mask") is not None,
            "needs": [name in needs for name in self._results],
            "with_indices": "indices" in needs,
            **options,
            **tensors,
        }
        return [values.get(name) for name in self.names]

    def unpack(self, args: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Any], tuple[str, ...]]:
        """Return the tensors, the options and the needs. Trailing defaults may be missing."""
        options: dict[str, Any] = {**self._fixed, **dict.fromkeys(self.names)}
        for name, value in zip(self.names, args, strict=False):
            options[name] = tuple(value) if isinstance(value, list) else value
        tensors = {name: options.pop(name) for name in self._arguments}
        flags = options.pop("needs", [True] * len(self._results))
        if "with_indices" in options:
            flags = [True, options.pop("with_indices")]
        if self._per_axis:
            options["dims"] = len(options[self._per_axis])
        needs = tuple(name for name, flag in zip(self._results, flags, strict=True) if flag)
        return tensors, options, needs
