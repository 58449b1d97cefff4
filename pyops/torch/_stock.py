"""Under `enable`, the way back to the kernel that was replaced, for a call that pyops declines.

No stable entry calls that kernel. So the bridge calls a private twin of the operator, whose kernel
is in Python and holds the replaced one.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from pyops._core.torch_bridge import DISPATCH_KEYS, PRIVATE, bridge, take_failure
from pyops._library import ffi
from pyops.torch._eager import untraced
from pyops.torch._run import REASONS

_raised: set[type] = set()  # The bridge holds an exception's type only by its address.


class Stock:
    """The twin of an operator such as "aten::grid_sampler_2d"."""

    def __init__(self, name: str) -> None:
        namespace, _, short = name.partition("::")
        self._packet = getattr(getattr(torch.ops, namespace), short)
        self.name = f"_pyops::stock_{short}"
        self.on_skip: Callable[[str], None] | None = None
        self._kernels: dict[str, Callable[..., Any]] = {}
        schema = self._packet.default._schema
        self._result_count = len(schema.returns)
        self._resizes = "upsample" in short and not short.endswith("backward")
        # PyTorch 2.10 cannot take a list of SymInt from the stable ABI.
        PRIVATE.define(str(schema).replace(name, self.name).replace("SymInt", "int"))
        for key in DISPATCH_KEYS:
            PRIVATE.impl(self.name, untraced(self._call, key), key)
        PRIVATE.impl(self.name, torch.library.fallthrough_kernel, "Autograd")

    def keep(self, key: str) -> None:
        """Hold on to the operator's present kernel."""
        keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
        self._kernels[key] = partial(
            torch.library.get_kernel(self._packet.default, key).call_boxed, keys
        )

    def _call(self, key: str, *args: Any, **kwargs: Any) -> Any:
        try:
            status, reason = take_failure()
            if self.on_skip:
                self.on_skip(REASONS.get(status, reason))
            if self._resizes and args[0].dtype == torch.uint8:
                # Threads that load images do this all the time, and `call_boxed` keeps the GIL.
                return self._packet.out(*args, **kwargs, out=args[0].new_empty(0))
            return self._kernels[key](*args, **kwargs)
        except BaseException as error:
            _raised.add(type(error))
            kind = ffi.cast("void *", id(type(error)))
            bridge.pyops_torch_raise_later(kind, str(error).encode(errors="replace"))
            return args[0] if self._result_count == 1 else (args[0],) * self._result_count


stock_of = cache(Stock)
