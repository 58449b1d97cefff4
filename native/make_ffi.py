"""Turn C headers into a cffi module, which imports far faster than they parse."""

import re
import sys
from pathlib import Path

from cffi import FFI

*headers, output = sys.argv[1:]
source = "".join(Path(header).read_text() for header in headers)
source = re.sub(r"#ifdef __cplusplus.*?#endif", "", source, flags=re.DOTALL)
ffi = FFI()
ffi.cdef(re.sub(r"^#.*", "", source, flags=re.MULTILINE))
ffi.set_source("_pyops", None)
ffi.emit_python_code(output)
