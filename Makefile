MODEL ?= HuggingFaceTB/SmolVLM-256M-Instruct
PYTHON ?= python3
BIN := .venv/bin
# Stamps: `make run` installs Foveal and the openai client, and `make install` adds the development tools.
RUNNABLE := .venv/.runnable
INSTALLED := .venv/.installed
BUILD_INPUTS := pyproject.toml setup.py $(wildcard kernels/cpu/*.h kernels/cpu/*.cpp)
# The index that torch comes from, if not pip's default. .venv remembers it, because the tests' torchvision works only
# with a torch from the same index.
TORCH_INDEX ?= $(shell cat .venv/.torch-index 2>/dev/null)
FROM_TORCH_INDEX = $(if $(TORCH_INDEX),$(BIN)/pip install $(1) --index-url '$(TORCH_INDEX)' && \
	echo '$(TORCH_INDEX)' > .venv/.torch-index)
PROTOC = $(BIN)/python -m grpc_tools.protoc -Iprotos protos/foveal/v1/*.proto \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1)
# Tests that measure time or exercise the kernels' threads, and so run alone. The rest run in parallel, one thread each.
ALONE := tests/kernels/test_backends.py tests/kernels/test_cpu_quantized.py tests/layers tests/e2e/test_api.py \
	tests/e2e/security/test_redis_faults.py tests/services/encoder/cache/test_redis_cache.py

# Tests of each service's core and of the shared code, in one process and on tiny random models. They start no server.
QUICK := tests/settings tests/rpc/test_wire.py tests/placeholders/test_guide.py tests/layers/test_decoder.py \
	tests/services/gateway/test_pipeline.py tests/services/gateway/test_admission.py tests/services/gateway/outputs \
	tests/services/renderer/test_renderer.py \
	tests/services/encoder/test_encoder.py tests/services/encoder/test_batcher.py \
	tests/services/llm/test_engine.py tests/services/llm/scheduling/test_scheduler.py \
	tests/services/llm/cache/test_manager.py tests/services/llm/sampling/test_sampler.py
# Property tests in those files that are too slow for `make test-quick`. `make test` runs them.
NOT_QUICK := not test_every_sequence_reads_only_its_own_context and not test_with_mixed_layers_no_block_leaks

.PHONY: help install run test test-quick bench gpu-check soak lint format protos check-protos check-wheel

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "%-14s%s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: $(INSTALLED) ## Create .venv, and install Foveal and the development tools there

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(RUNNABLE): $(BUILD_INPUTS) | $(BIN)/pip
	$(call FROM_TORCH_INDEX,torch)
	$(BIN)/pip install -e . openai
	touch $@

$(INSTALLED): $(BUILD_INPUTS) | $(BIN)/pip
	$(call FROM_TORCH_INDEX,torch torchvision)
	$(BIN)/pip install -e '.[dev]'
	touch $(RUNNABLE) $@

run: $(RUNNABLE) ## Serve MODEL, with more flags in ARGS. Installs only Foveal and the openai client
	exec $(BIN)/foveal serve $(MODEL) $(ARGS)

test: install ## Run all the tests or, with ARGS, pytest with those arguments
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(BIN)/pytest $(ALONE)
	OMP_NUM_THREADS=1 $(BIN)/pytest $(ALONE:%=--ignore=%) -n auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder
endif

test-quick: install ## Test each service's core, in under two minutes
	OMP_NUM_THREADS=1 $(BIN)/pytest $(QUICK) -k '$(NOT_QUICK)' $(ARGS)

bench: install ## Time MODEL against other installed servers, with flags in ARGS (see benchmarks/README.md)
	$(BIN)/python -m benchmarks $(MODEL) $(ARGS)

gpu-check: ## Test and time the CUDA path on random weights. Without .venv, it runs on PYTHON's own PyTorch
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu $(ARGS)

soak: install ## Send MODEL 2,000 mixed requests through random kills and disconnects (needs redis-server)
	$(BIN)/python -m benchmarks.fleet.soak $(MODEL) $(ARGS)

lint: install ## Check style, types, import rules and protos
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy -p benchmarks
	$(BIN)/lint-imports
	$(BIN)/buf lint protos

format: install ## Fix what ruff can
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

protos: install ## Generate the stubs in src/foveal/v1
	$(call PROTOC,src)

check-protos: install ## Check that the generated stubs match the protos
	@fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && $(call PROTOC,$$fresh) && \
		diff -r -x __init__.py -x __pycache__ $$fresh/foveal/v1 src/foveal/v1

check-wheel: install ## Build the sdist and the wheel, and serve a model from the wheel, outside the checkout
	$(BIN)/pytest tests/e2e/outside/check_wheel.py
