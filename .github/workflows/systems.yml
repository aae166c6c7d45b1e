name: systems

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        torch: ["2.9.1", "2.14.1"]
        include:
          - { torch: "2.9.1", python: "3.10" }
          - { torch: "2.14.1", python: "3.13" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install "torch==${{ matrix.torch }}" --editable ".[dev]"
      - run: torchdoctor env
      # Without fork each job imports torch, so the whole suite would take hours.
      - if: runner.os != 'Linux'
        run: >-
          python -m pytest -q -m "not slow" tests/devices/test_portability.py tests/devices/test_device_cases.py
          tests/run/test_skipping.py tests/checking/test_spellings.py tests/fixes/test_edits.py tests/test_manual.py
      - if: runner.os == 'Linux'
        run: python -m pytest -q -n auto --dist loadgroup -m "not slow"
