# Each target makes its own virtual environment, and needs only Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# More arguments for pytest, as in `make test ARGS="-k resume"`.
ARGS ?=

.PHONY: demo test test-frameworks soak lint bench bench-s3 bench-tfrecords bench-parquet-epoch bench-tokenising

demo: $(VENV)/.core
	$(BIN)/streamkit demo

# Four processes even on two cores, since many tests only wait for a timeout or a back-off.
test: $(VENV)/.dev
	$(BIN)/pytest -n 4 --dist worksteal $(ARGS)

# TensorFlow, JAX, Keras and Hugging Face's libraries pin what the other tests want newest.
test-frameworks: $(VENV)-frameworks/.frameworks
	STREAMKIT_TEST_REQUIRE=frameworks $(VENV)-frameworks/bin/python -m pytest -n 2 --dist loadfile -m frameworks $(ARGS)

soak: $(VENV)/.dev
	STREAMKIT_SOAK=1 $(BIN)/pytest tests/faults $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The peers' own pins keep them out of the main environment. A missed target stops no later part.
bench: $(VENV)-bench/.bench
	$(VENV)-bench/bin/python -m benchmarks $(ARGS); missed=$$?; \
		$(if $(ARGS),,$(MAKE) --keep-going bench-s3 bench-tfrecords bench-parquet-epoch bench-tokenising &&) \
		exit $$missed

# s3fs and the peers want different versions of botocore.
bench-s3: $(VENV)/.dev
	$(BIN)/python -m benchmarks s3 --no-peers $(ARGS)

bench-tfrecords: $(VENV)-frameworks/.frameworks
	$(VENV)-frameworks/bin/python -m benchmarks tfrecords --no-peers $(ARGS)

bench-parquet-epoch: $(VENV)-frameworks/.frameworks
	$(VENV)-frameworks/bin/python -m benchmarks parquet_epoch parquet_in_place --no-peers $(ARGS)

bench-tokenising: $(VENV)-frameworks/.frameworks
	$(VENV)-frameworks/bin/python -m benchmarks tokenising --no-peers $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable . torchvision
	touch $@

# s3fs allows few versions of botocore. Left alone, pip searches for minutes for the boto3 that fits.
$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[s3]'
	$(BIN)/pip install --quiet --editable '.[dev]' \
		"boto3==$$($(BIN)/python -c 'import botocore; print(botocore.__version__)')"
	touch $@

$(VENV)-frameworks/.frameworks: $(VENV)/.dev
	bash .ci/install-frameworks $(VENV)-frameworks $(VENV)
	touch $@

$(VENV)-bench/.bench: pyproject.toml
	$(PYTHON) -m venv $(VENV)-bench
	$(VENV)-bench/bin/pip install --quiet --editable '.[mosaic]' litdata polars timm open_clip_torch webdataset psutil matplotlib
	touch $@
