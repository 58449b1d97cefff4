"""Has libpyops check a call on tensors without running it."""

from collections.abc import Mapping

from pyops._arrays.view import Shape
from pyops._core.outline import Outline, outline
from pyops._core.record import Arrays, Options, Pass


def check_call(
    step: Pass, tensors: Arrays, options: Options, shapes: Mapping[str, Shape] | None = None
) -> None:
    """Raise what the call would, for `shapes` or else the tensors' own. Nothing may be symbolic."""
    unused = "mask" if options.get("masked") is False else None
    arguments = {
        name: Outline(shapes[name] if shapes else tuple(t.shape), str(t.dtype).rpartition(".")[2])
        for name, t in tensors.items()
        if t is not None and name != unused
    }
    outline(step, arguments, {name: v for name, v in options.items() if v is not None})
