# Each command makes its own virtual environment. The library is compiled once, into a wheel
# that they all install, and again only when its sources or MESON_ARGS change.
#
#   make demo [LEFT=a.png RIGHT=b.png]   depth from a stereo pair
#   make test [PEERS=1] [ARGS=...]       the tests; PEERS=1 installs PyTorch and the other peers
#   make sanitize [ARGS=...]             the C and Python tests under ASan and UBSan
#   make bench [ARGS=...]                the benchmarks, beside the peers
#   make lint                            formatting, linters and types
#   make clean
#
# ARGS goes to pytest, and MESON_ARGS (such as -Dcuda=enabled) to the build. SDIST=1 builds the
# wheel from the sdist, which holds the last commit. With -j, packages install during the compile.

PYTHON ?= python3
MESON_ARGS ?=

VENVS := .venv
BUILD := build-wheel
WHEEL := $(BUILD)/dist
SOURCES := pyproject.toml meson.build meson.options \
	$(sort $(shell find native backends pyops -type f -not -name '*.pyc')) \
	$(if $(filter -Dtests=true,$(MESON_ARGS)),$(wildcard tests/c/* tests/c/ops/* tests/compatibility/c/* examples/c/*))
NATIVE_SOURCES = $(shell find native backends tests examples \
	-name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')
TEST_VENV := $(VENVS)/$(if $(filter-out 0,$(PEERS)),peers,test)
# The commit that the sdist holds, if the wheel is built from one.
FROM_SDIST := $(if $(filter-out 0,$(SDIST)),$(or $(shell git rev-parse HEAD),unknown))
SANITIZED := build-sanitize
SANITIZE_ARGS := -Db_sanitize=address,undefined -Db_lundef=false -Db_ndebug=false -Doptimization=1 \
	-Dcuda=disabled -Dtests=true
# The workers' OpenMP teams share the cores, so a thread that waits must not spin.
test sanitize: export OMP_WAIT_POLICY := passive
PYTEST := python -m pytest -n auto --maxprocesses 8 --dist worksteal
# Modules are compiled when they are first imported, and most never are.
PIP_INSTALL := python -m pip install --quiet --disable-pip-version-check --no-compile

# The extras of pyproject.toml that each environment gets.
EXTRAS_demo := demo
EXTRAS_test := test demo dask
EXTRAS_peers := test demo dask peers
EXTRAS_sanitize := test
EXTRAS_lint := lint

.PHONY: demo test sanitize bench lint clean always
.DELETE_ON_ERROR:
.SECONDARY:

demo: $(VENVS)/demo/installed
	$(<D)/bin/python examples/stereo.py $(if $(LEFT),"$(LEFT)") $(if $(RIGHT),"$(RIGHT)")

test: $(TEST_VENV)/installed
	$(<D)/bin/$(PYTEST) $(ARGS)

# Python itself is not instrumented, so ASan is preloaded, with the C++ library whose exceptions it
# intercepts. The interpreter never frees all of its memory: leaks are left to the C tests.
# The two emulated cards run the same code, so one of them is enough.
sanitize: export ASAN_OPTIONS := allocator_may_return_null=1
sanitize:
	$(MAKE) $(VENVS)/sanitize/installed BUILD=$(SANITIZED) SDIST=0 \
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
	rm -rf $(VENVS) $(BUILD) $(SANITIZED) out

$(VENVS)/%/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

# An environment is ready once it has all that pyops needs, and installed once it has pyops too.
$(VENVS)/%/ready: $(VENVS)/%/pyvenv.cfg $(VENVS)/build/ready
	$(VENVS)/build/bin/python tools/requirements.py $(EXTRAS_$*) > $(@D)/requirements.txt
	$(@D)/bin/$(PIP_INSTALL) -r $(@D)/requirements.txt
	@touch $@

$(VENVS)/%/installed: $(VENVS)/%/ready $(WHEEL)/built
	$(@D)/bin/$(PIP_INSTALL) --no-deps --force-reinstall $(WHEEL)/*.whl
	@touch $@

$(VENVS)/build/ready: $(VENVS)/build/pyvenv.cfg pyproject.toml
	$(@D)/bin/$(PIP_INSTALL) build cffi 'meson>=1.9' 'meson-python>=0.17' ninja patchelf
	@touch $@

# meson remembers options, so a change of them starts the build afresh.
$(BUILD)/options: always
	@echo '$(MESON_ARGS) $(FROM_SDIST)' | cmp -s - $@ || \
		{ rm -rf $(@D); mkdir $(@D); echo '$(MESON_ARGS) $(FROM_SDIST)' > $@; }

# With MAKEFLAGS cleared, ninja uses every core whatever -j make was given.
$(WHEEL)/built: $(VENVS)/build/ready $(BUILD)/options $(SOURCES)
	rm -rf $(@D)
	MAKEFLAGS= PATH="$(CURDIR)/$(<D)/bin:$$PATH" python -m build --no-isolation --outdir $(@D) \
		$(if $(FROM_SDIST),,--wheel -Cbuild-dir=$(BUILD)/meson) \
		$(addprefix -Csetup-args=,$(MESON_ARGS))
	@touch $@
