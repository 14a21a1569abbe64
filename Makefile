PYTHON ?= python3
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

# The tests start hundreds of Pythons, and each would compile every module anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-quick test-slow test-kernels test-gpu test-pythons lint benchmarks browser

demo: .venv/demo-installed
	@$(BIN)/samerun explain "$(BIN)/python examples/attention/train.py old" \
		"$(BIN)/python examples/attention/train.py new"; test $$? -eq 1

test: .venv/dev-installed browser test-kernels
	$(BIN)/pytest -q -n 2 --dist loadgroup -m "not slow"

test-slow: .venv/dev-installed browser
	$(BIN)/pytest -q -n 2 --dist loadgroup -m slow

test-kernels: .venv/dev-installed .venv/triton-unpacked
	PYTHONPATH=$(CURDIR)/.venv/triton $(BIN)/pytest -q -n 2 tests/kernels

# torch's CUDA build brings the Triton that it needs.
test-gpu: .venv/dev-installed
	$(BIN)/python -c "import torch, triton; print(torch.cuda.get_device_name(), triton.__version__)"
	$(BIN)/pytest -q tests/kernels tests/adapters/torch/test_cuda.py
	$(BIN)/python benchmarks/gpu.py

test-quick: .venv/dev-installed
	$(BIN)/pytest -q -n 2 tests/core tests/comparison/blame tests/comparison/test_verdicts.py \
		tests/adapters/test_nests.py tests/recording/test_recording.py tests/recording/test_live.py \
		tests/report/diff/test_text.py tests/storage/test_folder.py tests/storage/test_fixtures.py

test-pythons: test-3.12 test-3.13

test-3.%:
	test -x .venv-3.$*/bin/pip || "$$($(PYTHON) tests/pythons.py 3.$*)" -m venv .venv-3.$*
	.venv-3.$*/bin/pip install --quiet --no-compile -r requirements/core.txt
	.venv-3.$*/bin/pytest -q -n 2 --no-frameworks -m "not slow" --ignore tests/test_installation.py

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: .venv/docs-installed
	$(BIN)/python docs/generate.py
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . build/docs
	@echo "The site is build/docs/index.html"

benchmarks: .venv/benchmarks-installed
	for script in $(filter-out %/harness.py %_cases.py,$(wildcard benchmarks/*.py)); do \
		$(BIN)/python $$script || exit; done

# The pages' tests drive Chromium and Firefox. They skip a missing one, but CI must have Chromium.
APT_INSTALL := $(SUDO) apt-get install -qqy --no-install-recommends
browser:
	-@which chromedriver >/dev/null && which firefox-esr firefox | grep -q . || \
		{ $(SUDO) apt-get update -qq; \
		$(APT_INSTALL) chromium chromium-driver firefox-esr || $(APT_INSTALL) chromium chromium-driver; }

# In a folder of its own, since torch would import it in every process that has an optimizer.
.venv/triton-unpacked: requirements/kernels.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --upgrade --target .venv/triton -r $<
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/%-installed: requirements/%.txt requirements/demo.txt pyproject.toml src/samerun/core/native.c | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile -r $<
	@touch $@
