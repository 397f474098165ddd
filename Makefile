# Each target sets up .venv with what it needs.
PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test test-slow test-integrations lint docs pictures bench bench-data bench-gpu

demo: .venv/with-demo
	$(BIN)/python examples/demo.py

test: .venv/with-test
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m "not slow" $(ARGS)

test-slow: .venv/with-test
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m slow $(ARGS)

test-integrations: .venv/with-integrations
	$(BIN)/pytest tests/integrations $(ARGS)

lint: .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/with-docs
	$(BIN)/sphinx-build --fail-on-warning --keep-going --fresh-env docs docs/_build

pictures: .venv/with-test
	mkdir -p build
	$(BIN)/pytest tests/test_docs.py --basetemp=build/pictures \
		-k "tutorial.md or stretches.md or distributions.md or harmonising.md"
	cp build/pictures/*[0-9]/*.jpg docs/

bench: .venv/with-bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-data: .venv/with-bench
	$(BIN)/python -m benchmarks.large_data $(ARGS)

bench-gpu: .venv/with-demo
	$(BIN)/python benchmarks/gpu.py

needs-demo = ".[plot]" torchvision
needs-test = ".[test,plot,dask]"
needs-integrations = ".[test,integrations]"
needs-lint = ".[lint,test,plot,dask]"
needs-docs = ".[docs]"
needs-bench = ".[bench,dask]"

.PRECIOUS: .venv/with-%
.venv/with-%: setup.cfg constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable $(needs-$*)
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
