# The manual and the API reference as a site, in out/docs. A warning fails the build.

.PHONY: docs

docs: $(VENV)/.installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict
