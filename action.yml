name: torchdoctor
description: Fail a pull request that breaks a PyTorch model or outgrows its GPU, with a comment on the guilty line.

# No input is written into a script: each reaches the shell in a variable, and so only as data.
inputs:
  command:
    description: check, memplan or run.
    default: check
  targets:
    description: One for each line. By default, those in pyproject.toml, else the whole folder.
    default: ""
  gpu:
    description: The memory budget, as a known card.
    default: ""
  gpu-memory:
    description: The memory budget, as a size such as 24GiB.
    default: ""
  max-growth:
    description: Fail if a model's peak is this far above the baseline's, such as 10%.
    default: ""
  html:
    description: Also write the HTML report to this path.
    default: ""
  sarif:
    description: Also write SARIF to this path.
    default: ""
  arguments:
    description: Any other arguments, one for each line, such as --input=f32[8,3,224,224].
    default: ""
  working-directory:
    description: The folder to run in.
    default: .
  python:
    description: The Python that has the project's dependencies. torchdoctor is installed beside them.
    default: python

runs:
  using: composite
  steps:
    - name: Install torchdoctor
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PYTHON: ${{ inputs.python }}
      run: |
        "$PYTHON" -m pip install --quiet "$GITHUB_ACTION_PATH"
    - name: Run torchdoctor
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PYTHON: ${{ inputs.python }}
        COMMAND: ${{ inputs.command }}
        TARGETS: ${{ inputs.targets }}
        GPU: ${{ inputs.gpu }}
        GPU_MEMORY: ${{ inputs.gpu-memory }}
        MAX_GROWTH: ${{ inputs.max-growth }}
        HTML: ${{ inputs.html }}
        SARIF: ${{ inputs.sarif }}
        ARGUMENTS: ${{ inputs.arguments }}
      run: |
        words=("$COMMAND" --format=github)
        if [ -n "$GPU" ]; then words+=("--gpu=$GPU"); fi
        if [ -n "$GPU_MEMORY" ]; then words+=("--gpu-memory=$GPU_MEMORY"); fi
        if [ -n "$MAX_GROWTH" ]; then words+=("--max-growth=$MAX_GROWTH"); fi
        if [ -n "$HTML" ]; then words+=("--report=html=$HTML"); fi
        if [ -n "$SARIF" ]; then words+=("--report=sarif=$SARIF"); fi
        while read -r line; do
          line=${line%$'\r'}
          if [ -n "$line" ]; then words+=("$line"); fi
        done <<< "$TARGETS"$'\n'"$ARGUMENTS"
        # One stream, so that a script's output stays between the marks that make the runner ignore it.
        "$PYTHON" -m torchdoctor "${words[@]}" 2>&1
