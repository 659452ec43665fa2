BIN := .venv/bin
# The second make sees the stamps as the script leaves them: none, if it made .venv anew.
install = @launch/venv.sh .venv "$(PYTHON)" && $(MAKE) --silent .venv/.$(1)

.PHONY: demo test test-slow bench

demo:
	$(call install,core)
	$(BIN)/python -m turing_jax.main --config=digits --workdir=runs/demo

test:
	$(call install,dev)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow" --durations=20

test-slow:
	$(call install,dev)
	$(BIN)/python -m pytest -n 2 -m slow

bench:
	$(call install,bench)
	$(BIN)/python -m benchmarks.run $(ARGS)

.venv/.core .venv/.dev .venv/.bench: .venv/.%: pyproject.toml
	@echo "Installing into .venv"
	$(BIN)/python -m pip install --quiet --editable '.$(if $(filter core,$*),,[$*])'
	touch $@
