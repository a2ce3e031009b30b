PYTHON ?= python3
BIN := .venv/bin
RUNTIME := .venv/.runtime
INSTALLED := .venv/.installed
# pip byte-compiles what it copies, but not an editable install.
PACKAGES := ctrforge inference preprocess trainer vertex

DOCKER ?= docker
TARGET ?= hugectr
IMAGE ?= trainer
CRITEO ?= $(if $(CTRFORGE_TEST_DATA),$(CTRFORGE_TEST_DATA)/data/criteo)

.PHONY: demo test quick stubs lint bench install nvtabular triton peers serving-peers image push check-images

demo: $(RUNTIME)
	$(BIN)/python examples/demo.py demo

# Three workers keep two cores busy while a test waits. The tests of threads ask for more than one themselves.
# tests/conftest.py orders the files.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest \
  --numprocesses 3 --dist loadfile --no-loadscope-reorder

test: install
	$(PYTEST)

quick: install
	$(PYTEST) -m "not slow"

stubs: install
	$(BIN)/python -m tools.write_stubs

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Every part runs, and any missed target fails the whole.
bench: nvtabular peers serving-peers
	@missed=0; for part in step_time sequences paper_schedule busy_core regularization "whole_job $(if $(CRITEO),--criteo $(CRITEO))" reader cold_start preprocessing small_files memory sharding scoring_memory serving_sequences bucket \
	  $(foreach part,retraining serving serving_soak,"$(part) $(if $(CRITEO),--criteo $(CRITEO))"); do \
	  .venv-peers/bin/python -m benchmarks.$$part || missed=1; \
	done; exit $$missed

image:
	$(DOCKER) build --platform linux/amd64 --target $(TARGET) --tag $(IMAGE) --build-arg IMAGE=$(IMAGE) $(BUILD_FLAGS) .

push:
	$(if $(findstring /,$(IMAGE)),,$(error name the image, as in IMAGE=REGION-docker.pkg.dev/PROJECT/REPOSITORY/trainer))
	$(MAKE) image
	$(DOCKER) push $(IMAGE)

check-images:
	tests/check-images $(CRITEO)

nvtabular: .venv-nvtabular/.installed

# NVTabular needs old libraries, and declares dependencies that pip refuses.
.venv-nvtabular/.installed: requirements-nvtabular.txt
	$(PYTHON) -m venv .venv-nvtabular
	.venv-nvtabular/bin/pip install --quiet --requirement requirements-nvtabular.txt
	.venv-nvtabular/bin/pip install --quiet --no-deps nvtabular==23.8.0 merlin-core==23.8.0
	touch $@

triton: .venv-triton/.installed

# Only the server in PyTriton's wheel is used, so its dependencies are left out.
.venv-triton/.installed: inference/triton_export/requirements.txt
	$(PYTHON) -m venv .venv-triton
	.venv-triton/bin/pip install --quiet --requirement $<
	.venv-triton/bin/pip install --quiet --no-deps nvidia-pytriton==0.7.0
	touch $@

serving-peers: $(foreach peer,fastapi kserve mlserver,.venv-serving/$(peer)/.installed)

# Each peer holds other libraries at versions of its own.
fastapi_PACKAGES := fastapi 'uvicorn[standard]'
kserve_PACKAGES := kserve==0.21.0
mlserver_PACKAGES := mlserver==1.7.1
.venv-serving/%/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet onnxruntime pyarrow $($*_PACKAGES)
	touch $@

peers: .venv-peers/.installed

.venv-peers/.installed: requirements-peers.txt setup.cfg constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --constraint constraints.txt --editable '.[serve]' --requirement requirements-peers.txt
	.venv-peers/bin/pip install --quiet --no-deps torchrec==1.8.0
	touch $@

install: $(INSTALLED)

$(RUNTIME): setup.cfg pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[serve]'
	$(BIN)/python -m compileall -q $(PACKAGES)
	touch $@

$(INSTALLED): $(RUNTIME)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
