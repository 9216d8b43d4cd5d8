# The checks that need a GPU. They use the packages of GPU_PYTHON and nothing from the network: see docs/gpu.md.
GPU_PYTHON ?= python3
GPU_STAGE ?= $(CURDIR)/build/gpu-stage
GPU_SITE := $(CURDIR)/build/gpu-site
GPU_RUN := PYTHONPATH="$(GPU_SITE):$(GPU_STAGE)/python" LOWTIDE_CACHE_DIR="$(CURDIR)/build/gpu-cache" $(GPU_PYTHON)

.PHONY: test-gpu bench-gpu stage-gpu install-gpu

test-gpu: install-gpu
	LOWTIDE_TEST_DEVICE=cuda $(GPU_RUN) -m pytest -q tests/gpu

bench-gpu: install-gpu
	$(GPU_RUN) benchmarks/gpu/compare.py

# Run where there is a network, with the Python version and the JAX release of the GPU machine.
stage-gpu:
	$(GPU_PYTHON) -m pip install -q --upgrade --target "$(GPU_STAGE)/python" scikit-build-core nanobind flatbuffers \
	  orbax-checkpoint "jax==$$($(GPU_PYTHON) -c 'import jax; print(jax.__version__)')"
	cd "$(GPU_STAGE)/python" && rm -rf jax jax-* jaxlib jaxlib-* numpy numpy-* numpy.libs
	cmake -S . -B "$(GPU_STAGE)/configure" -DFETCHCONTENT_BASE_DIR="$(GPU_STAGE)/sources" \
	  -DFETCHCONTENT_TRY_FIND_PACKAGE_MODE=NEVER -DCMAKE_FIND_ROOT_PATH=/nonexistent -DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY
	rm -rf "$(GPU_STAGE)/configure" "$(GPU_STAGE)"/sources/*-build "$(GPU_STAGE)"/sources/*-subbuild

install-gpu:
	@$(GPU_PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' || \
	  { echo "This target needs a GPU, and $(GPU_PYTHON) has no torch that finds one. Set GPU_PYTHON if another has."; exit 1; }
	rm -rf "$(GPU_SITE)"
	$(GPU_RUN) -m pip install -q --no-index --no-build-isolation --no-deps --target "$(GPU_SITE)" . \
	  -Cbuild-dir=build/gpu-wheel -Ccmake.define.FETCHCONTENT_BASE_DIR="$(GPU_STAGE)/sources" \
	  -Ccmake.define.FETCHCONTENT_FULLY_DISCONNECTED=ON
	$(GPU_RUN) -m lowtide.torch build
