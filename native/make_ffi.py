"""Turn pyops.h into a cffi module, which imports far faster than the header parses."""

import re
import sys
from pathlib import Path

from cffi import FFI

header, output = sys.argv[1:]
source = re.sub(r"#ifdef __cplusplus.*?#endif", "", Path(header).read_text(), flags=re.DOTALL)
ffi = FFI()
ffi.cdef(re.sub(r"^#.*", "", source, flags=re.MULTILINE))
ffi.set_source("_pyops", None)
ffi.emit_python_code(output)
