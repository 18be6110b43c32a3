name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is `python3`. `make test-py312` finds the other, and so needs no micromamba.
          python-version: |
            3.12
            3.11
          cache: pip
      # `make compile-check` cuts the compilers off the network, in a user namespace.
      - run: sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
