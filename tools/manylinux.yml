# The compiler of `make wheel`. It links against glibc 2.28, as NumPy's and PyTorch's wheels do.
channels: [conda-forge, nodefaults]
dependencies:
  - gxx_impl_linux-64=12.4.0
  - binutils_impl_linux-64=2.46.1
  - sysroot_linux-64=2.28
  # The wheel carries this, and libraries that load after pyops share it, so it should be new.
  - libgomp=16.2.0
