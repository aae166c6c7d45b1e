# Models need the project's own torch and dependencies, so the hook runs the torchdoctor that is installed beside them.
- id: torchdoctor
  name: torchdoctor
  description: Build the project's PyTorch models and probe them on cpu, cuda and mps.
  entry: torchdoctor check --quiet
  language: system
  files: (\.py|\.ipynb|(^|/)pyproject\.toml|(^|/)torchdoctor-baseline\.json)$
  pass_filenames: false
  require_serial: true
  stages: [pre-push, manual]
  minimum_pre_commit_version: "3.2.0"
