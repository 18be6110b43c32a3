# The benchmarks that need no download and no large disk. See docs/performance.md.
# BENCH narrows a run, as in BENCH=update.
BENCH ?= update training_step plain_steps scaling autocast optax_gap checkpoints take_over many_leaves

.PHONY: bench

bench: $(VENV)/.installed-dev
	for name in $(BENCH); do $(BIN)/python -m benchmarks.$$name || exit; done
