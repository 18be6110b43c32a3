import os

# `make compile-check` names this file, so there it is collected and fails without its compiler.
collect_ignore = [] if "FUNCTRAIN_COMPILER" in os.environ else ["test_compiled.py"]
