# The manual and the API reference as a site, in out/docs. A warning fails the build.

.PHONY: docs

docs: $(VENV)/.installed-dev
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet docs out/docs
