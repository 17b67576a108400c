# Each target sets up what it needs in build/venv, on top of what PYTHON has installed already.
# ARGS goes to pytest or to the benchmarks. LIBRARIES names more packages for test-gpu to install.

PYTHON ?= python3
OPERATIONS ?= 10000000
RELEASES ?= 2.11.0 2.12.1 2.13.0 2.14.1
VENV := build/venv
RUN := $(VENV)/bin/python

# The tests start Python a hundred times, and without bytecode each start compiles PyTorch's sources.
unexport PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX ?= $(CURDIR)/build/bytecode

BASE := 'torch>=2.11.dev0,<2.15' rich setuptools $(if $(shell command -v ninja),,ninja)
TEST := $(BASE) pytest numpy matplotlib hypothesis
NEED = @$(PYTHON) scripts/make_venv.py $(VENV)

.PHONY: demo test test-gpu stress bench lint wheel clean

demo:
	$(NEED) $(BASE)
	@$(RUN) -m benchmarks.demo

test:
	$(NEED) $(TEST) ipython pytest-xdist uv
	OMP_NUM_THREADS=1 $(RUN) -m pytest -n logical --maxprocesses 4 --maxschedchunk 8 $(ARGS)

test-gpu:
	$(NEED) $(TEST) $(LIBRARIES)
	$(RUN) -m pytest tests/gpu -rfEs $(ARGS)

stress:
	$(MAKE) -s -j$(shell nproc) -C tests/native
	TORCH_POOL_STRESS_OPERATIONS=$(OPERATIONS) build/native-plain/tests what_is_remembered_stays_bounded_while_loops_come_and_go
	TORCH_POOL_STRESS_OPERATIONS=$(OPERATIONS) build/native-plain/tests threads_stress_everything_and_nothing_leaks
	@echo "$(OPERATIONS) operations, and nothing was corrupted or leaked"

bench:
	$(NEED) $(BASE) matplotlib transformers torchvision peft timm torch-geometric accelerate diffusers bitsandbytes
	$(RUN) -m benchmarks $(ARGS)

lint:
	$(NEED) $(TEST) ruff==0.17.8 mypy==2.5.0 clang-format==23.1.5 clang-tidy==23.1.7
	$(RUN) scripts/lint.py

wheel:
	$(PYTHON) scripts/make_wheel.py build/wheel $(RELEASES)

clean:
	rm -rf build dist *.egg-info
