name: torchdoctor

on: pull_request

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    defaults:
      run:
        working-directory: <FOLDER>
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: <PYTHON>
      - name: Install the project
        run: <INSTALL>
      - name: Install torchdoctor
        env:
          TORCHDOCTOR_SOURCE: <SOURCE>
        run: pip install "${TORCHDOCTOR_SOURCE:?set this repository variable to the git URL of torchdoctor}"
      - name: Check the models
        run: torchdoctor check --format github --report "html=$RUNNER_TEMP/torchdoctor.html"<RUNS>
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: torchdoctor
          path: ${{ runner.temp }}/torchdoctor.html
