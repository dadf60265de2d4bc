# Each target does all of its own set-up, so any of them works in a fresh clone.

BIN := .venv/bin
INSTALLED := .venv/installed
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: bench chaos demo test test-agents test-lowest test-rq test-sdks test-services lint pins
.PHONY: sandbox server

demo: $(INSTALLED) server
	@$(BIN)/lowtide demo

test: $(INSTALLED) server sandbox
	$(BIN)/pytest --numprocesses 4 -m "not services" $(PYTEST_ARGS)

# These tests drive Prometheus, Chromium and other programs, which .ci/run lists.
test-services: $(INSTALLED) server
	$(BIN)/pytest -m services $(PYTEST_ARGS)

# The real agents against a mock model on loopback. dsh is 308 MB; the other two come through npm:
# make test-agents AGENTS="dsh claude codex"
# TMPDIR is moved since dsh gets a /tmp of its own, which would hide our files by accident.
AGENTS ?= dsh
test-agents: $(INSTALLED) server sandbox
	@scripts/install-agents .venv/agents $(AGENTS)
	@test "$$(uname) $(filter claude,$(AGENTS))" != "Linux claude" || scripts/install-programs socat
	AGENTS="$(AGENTS)" TMPDIR=/var/tmp PATH="$(CURDIR)/.venv/agents/bin:$$PATH" \
		$(BIN)/pytest tests/jobs/kinds/agent/real_*.py tests/mcp/real_agents.py $(PYTEST_ARGS)

# The oldest RQ that is supported, and the tools around RQ. rq-exporter needs an RQ of its own.
test-rq: $(INSTALLED) server
	@for name in oldest-rq rq-exporter; do PYTHON=$(BIN)/python scripts/create-venv .venv/$$name; done
	@.venv/oldest-rq/bin/pip install --quiet --editable . --requirement tests/jobs/stock/oldest-rq.txt
	@.venv/rq-exporter/bin/pip install --quiet rq-exporter==3.1.0
	PATH="$(CURDIR)/.venv/oldest-rq/bin:$$PATH:$(CURDIR)/.venv/rq-exporter/bin" \
		.venv/oldest-rq/bin/pytest tests/jobs/stock/test_*.py tests/jobs/stock/rq_tools.py \
		tests/jobs/worker/test_workers.py -k "stock or rq_reads" $(PYTEST_ARGS)

# The journal and half price, under real workers, the providers' SDKs and pydantic-ai.
test-sdks: $(INSTALLED) server
	@PYTHON=$(BIN)/python scripts/create-venv .venv/sdks
	@.venv/sdks/bin/pip install --quiet --editable . --requirement tests/jobs/meter/real-sdks.txt
	PATH="$(CURDIR)/.venv/sdks/bin:$$PATH" .venv/sdks/bin/pytest tests/jobs/meter/real_sdks.py $(PYTEST_ARGS)

test-lowest: $(BIN)/uv server
	.ci/check-lowest

# Every trial of the fault run. A short run, or one trial again: make chaos CHAOS_ARGS="--short --seed 7 single"
chaos: $(INSTALLED) server
	$(BIN)/python -m tests.chaos $(CHAOS_ARGS)

# About 15 minutes, on a machine that does nothing else. One row: make bench BENCH_ARGS=submit
bench: $(INSTALLED) server
	$(BIN)/python -m benchmarks $(BENCH_ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@scripts/install-programs stylua luacheck
	$(BIN)/python scripts/lint_lua.py

# Pins what pyproject.toml newly asks for. To move the others too: make pins UV_ARGS=--upgrade
pins: $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 \
		--custom-compile-command "make pins" --no-annotate --quiet \
		--output-file requirements-dev.txt $(UV_ARGS)

server: | $(BIN)/python
	@scripts/install-programs redis-server

# Only Linux has bubblewrap, which shuts agents off from lowtide.
sandbox: | $(BIN)/python
	@test "$$(uname)" != Linux || scripts/install-programs bwrap

$(BIN)/uv: | $(BIN)/python
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

$(INSTALLED): requirements-dev.txt pyproject.toml | $(BIN)/python
	@echo "Installing lowtide and its pinned dependencies in .venv ..."
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check \
		--requirement requirements-dev.txt --editable .
	@touch $@

$(BIN)/python:
	@scripts/create-venv .venv
