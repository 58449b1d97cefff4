# Each command makes its own virtual environment, and compiles again only what has changed.
#
#   make demo [LEFT=a.png RIGHT=b.png]   depth from a stereo pair, on a build for this processor
#   make wheel                           a manylinux wheel with every backend, in dist/
#   make test [PEERS=1] [ARGS=...]       the tests; PEERS=1 installs PyTorch and the other peers
#   make sanitize [ARGS=...]             the C and Python tests under ASan and UBSan
#   make bench [ARGS=...]                the benchmarks, beside the peers
#   make lint                            formatting, linters and types
#   make clean
#
# ARGS goes to pytest, and MESON_ARGS (such as -Dcuda=enabled) to the build. SDIST=1 builds the
# wheel from the sdist, which holds the last commit. RELEASE=1 tests or benchmarks the wheel of
# `make wheel`. With -j, packages install during the compile.

PYTHON ?= python3
MESON_ARGS ?=

VENVS := .venv
TOOLCHAIN := $(CURDIR)/$(VENVS)/manylinux
MICROMAMBA ?= $(if $(filter x86_64,$(shell uname -m)),$(shell command -v micromamba))

ifeq ($(filter-out 0,$(RELEASE)),)
BUILD := build-wheel
WHEEL := $(BUILD)/dist
else
BUILD := build-release
WHEEL := dist
RELEASE_ARGS := -Dcuda=enabled
ifneq ($(MICROMAMBA),)
PLATFORM := manylinux_2_28_x86_64
TOOLS := $(TOOLCHAIN)/bin/x86_64-conda-linux-gnu
override CXX := $(TOOLS)-g++
# Containers call the first of these for an impossible size. Only a libstdc++ from gcc 11 on has it.
FLAGS := -D__throw_bad_array_new_length=__throw_bad_alloc
# gcc 12.4 warns of every std::copy from a single element.
FLAGS += -Wno-array-bounds -Wno-stringop-overflow -Wno-stringop-overread
COMPILERS := CC=$(TOOLS)-gcc CXX=$(CXX) AR=$(TOOLS)-ar NVCC_CCBIN=$(CXX) \
	CXXFLAGS="$(FLAGS)" CUFLAGS="$(FLAGS:-W%=-Xcompiler=-W%)" CFLAGS= CPPFLAGS= LDFLAGS=
endif
endif

SOURCES := pyproject.toml meson.build meson.options \
	$(sort $(shell find native backends pyops -type f -not -name '*.pyc')) \
	$(if $(filter -Dtests=true,$(MESON_ARGS)),$(wildcard tests/c/* tests/c/ops/* tests/compatibility/c/* examples/c/*))
NATIVE_SOURCES = $(shell find native backends tests examples \
	-name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')
TEST_VENV := $(VENVS)/$(if $(filter-out 0,$(PEERS)),peers,test)
# The commit that the sdist holds, if the wheel is built from one.
FROM_SDIST := $(if $(filter-out 0,$(SDIST)),$(or $(shell git rev-parse HEAD),unknown))
# The demo's arrays are NumPy's, so it needs another backend only if PYOPS_BACKEND asks for one.
# Full optimisation would take longer to compile than it saves in one run.
DEMO_ARGS := -Dcpu_isas=native -Dbridges=false -Doptimization=1 \
	$(if $(filter cuda CUDA,$(PYOPS_BACKEND)),,-Dcuda=disabled) \
	$(if $(filter xpu XPU,$(PYOPS_BACKEND)),,-Dxpu=false)
SANITIZED := build-sanitize
SANITIZE_ARGS := -Db_sanitize=address,undefined -Db_lundef=false -Db_ndebug=false -Doptimization=1 \
	-Dcuda=disabled -Dtests=true
# The workers' OpenMP teams share the cores, so a thread that waits must not spin.
test sanitize: export OMP_WAIT_POLICY := passive
# Nor must the threads of NumPy's BLAS, which have no such setting.
test sanitize: export OPENBLAS_NUM_THREADS := 1
# Many tests start a process. Without cached bytecode, each would compile PyTorch or NumPy again.
test sanitize: export PYTHONDONTWRITEBYTECODE :=
test sanitize: export PYTHONPYCACHEPREFIX := $(abspath $(VENVS))/bytecode
PYTEST := python -m pytest -n auto --maxprocesses 8 --dist worksteal
# Modules are compiled when they are first imported, and most never are.
PIP_INSTALL := python -m pip install --quiet --disable-pip-version-check --no-compile

# The extras of pyproject.toml that each environment gets.
EXTRAS_demo := demo
EXTRAS_test := test demo dask
EXTRAS_peers := test demo dask peers
EXTRAS_sanitize := test
EXTRAS_lint := lint

.PHONY: demo wheel test sanitize bench lint clean always
.DELETE_ON_ERROR:
.SECONDARY:

demo:
	@$(PYTHON) tools/progress.py $(VENVS)/demo.log $(MAKE) -j2 $(VENVS)/demo/installed \
		RELEASE=0 SDIST=0 BUILD=build-demo MESON_ARGS='$(DEMO_ARGS) $(MESON_ARGS)'
	@$(VENVS)/demo/bin/python examples/stereo.py $(if $(LEFT),"$(LEFT)") $(if $(RIGHT),"$(RIGHT)")

wheel:
	@$(MAKE) --no-print-directory -j2 dist/built RELEASE=1
	@ls dist/*.whl

test: $(TEST_VENV)/installed
	$(<D)/bin/$(PYTEST) $(ARGS)

# Python itself is not instrumented, so ASan is preloaded, with the C++ library whose exceptions it
# intercepts. The interpreter never frees all of its memory: leaks are left to the C tests.
# The two emulated cards run the same code, so one of them is enough.
sanitize: export ASAN_OPTIONS := allocator_may_return_null=1
sanitize:
	$(MAKE) $(VENVS)/sanitize/installed RELEASE=0 SDIST=0 BUILD=$(SANITIZED) \
		MESON_ARGS='$(MESON_ARGS) $(SANITIZE_ARGS)'
	$(VENVS)/build/bin/meson test -C $(SANITIZED)/meson --no-rebuild --print-errorlogs
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=$$ASAN_OPTIONS:detect_leaks=0 $(VENVS)/sanitize/bin/$(PYTEST) -q \
		--capture=sys -m 'not plain_malloc' -k 'not kunlun2' $(ARGS)

bench: $(VENVS)/peers/installed
	@mkdir -p out
	$(<D)/bin/python -m pytest tests/benchmarks -q --backends all \
		--benchmark-columns min,median,rounds --benchmark-json out/bench.json $(ARGS)

# mypy reads PyTorch's types, so it runs where the peers are installed.
lint: $(VENVS)/lint/ready $(VENVS)/peers/ready
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check .
	$(<D)/bin/mypy --python-executable $(VENVS)/peers/bin/python
	@echo clang-format; $(<D)/bin/clang-format --dry-run --Werror $(NATIVE_SOURCES)

clean:
	rm -rf $(VENVS) build-demo build-wheel build-release $(SANITIZED) dist out

$(VENVS)/%/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

# An environment is ready once it has all that pyops needs, and installed once it has pyops too.
$(VENVS)/%/ready: $(VENVS)/%/pyvenv.cfg $(VENVS)/build/ready
	$(VENVS)/build/bin/python tools/requirements.py $(EXTRAS_$*) > $(@D)/requirements.txt
	$(@D)/bin/$(PIP_INSTALL) -r $(@D)/requirements.txt
	@touch $@

# A wheel's stamp holds its checksum, which tells whether an environment has that very wheel.
STAMP = cksum $(@D)/*.whl > $@
$(VENVS)/%/installed: $(VENVS)/%/ready $(WHEEL)/built always
	@cmp -s $(WHEEL)/built $@ || $(@D)/bin/$(PIP_INSTALL) --no-deps --force-reinstall $(WHEEL)/*.whl
	@cp $(WHEEL)/built $@

$(VENVS)/build/ready: $(VENVS)/build/pyvenv.cfg pyproject.toml
	$(@D)/bin/$(PIP_INSTALL) build cffi 'meson>=1.9' 'meson-python>=0.17' ninja patchelf
	@touch $@

$(VENVS)/repair/ready: $(VENVS)/repair/pyvenv.cfg
	$(@D)/bin/$(PIP_INSTALL) 'auditwheel>=6.3' patchelf 'wheel>=0.40'
	@touch $@

$(TOOLCHAIN)/ready: tools/manylinux.yml
	rm -rf $(@D) build-release/meson
	$(MICROMAMBA) create --yes --quiet --prefix $(@D) --file $<
	@touch $@

# meson remembers options and compilers, so a change of them starts the build afresh.
OPTIONS := $(MESON_ARGS) $(FROM_SDIST) $(COMPILERS)
$(BUILD)/options: always
	@echo '$(OPTIONS)' | cmp -s - $@ || { rm -rf $(@D); mkdir $(@D); echo '$(OPTIONS)' > $@; }

# With MAKEFLAGS cleared, ninja uses every core whatever -j make was given.
$(BUILD)/dist/built: $(VENVS)/build/ready $(if $(COMPILERS),$(TOOLCHAIN)/ready) $(BUILD)/options $(SOURCES)
	rm -rf $(@D)
	MAKEFLAGS= PATH="$(CURDIR)/$(<D)/bin:$$PATH" $(COMPILERS) \
		python -m build --no-isolation --outdir $(@D) \
		$(if $(FROM_SDIST),,--wheel -Cbuild-dir=$(BUILD)/meson) \
		$(addprefix -Csetup-args=,$(RELEASE_ARGS) $(MESON_ARGS))
	@$(STAMP)

dist/built: $(VENVS)/repair/ready build-release/dist/built tools/repair-wheel
	rm -f $(@D)/*.whl
	PATH="$(CURDIR)/$(<D)/bin:$$PATH" CXX='$(CXX)' \
		tools/repair-wheel build-release/dist/*.whl --wheel-dir $(@D) --plat $(or $(PLATFORM),auto)
	@$(if $(PLATFORM),,echo "Without micromamba on x86-64, this wheel needs a glibc about as new as this machine's.")
	@$(STAMP)
