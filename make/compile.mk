# Compiles for TPUs and H100s without having either. See docs/parity.md.

COMPILERS := tpu cuda
COMPILER_PACKAGES_tpu := libtpu
# nvidia-cuda-nvcc brings ptxas and libdevice.
COMPILER_PACKAGES_cuda := jax-cuda13-plugin jax-cuda13-pjrt nvidia-cuda-nvcc

.PHONY: compilers compile-check $(COMPILERS:%=compile-check-%) $(COMPILERS:%=compiler-%)

compilers: $(COMPILERS:%=compiler-%)

# The installs take turns, since both write the egg-info. The checks run side by side.
compile-check: compilers
	$(MAKE) --jobs=2 --keep-going --output-sync $(COMPILERS:%=compile-check-%)

# --confcutdir leaves out the parity tests' fixtures, which need packages that are not here.
$(COMPILERS:%=compile-check-%): compile-check-%: compiler-%
	parity_tests/compilers/with-compiler $* -m pytest -q -rP -p no:cacheprovider \
		--confcutdir=parity_tests/compilers parity_tests/compilers/test_compiled.py

$(COMPILERS:%=compiler-%): compiler-%: .venv-%/.compiler

$(COMPILERS:%=.venv-%/.compiler): .venv-%/.compiler: pyproject.toml make/constraints/default.txt make/constraints/compilers.txt
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --no-compile --constraint make/constraints/default.txt \
		--constraint make/constraints/compilers.txt --editable . pytest $(COMPILER_PACKAGES_$*)
	touch $@
