# The quick checks of .ci/run. The version of ruff is that of the `lint` extra in pyproject.toml.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: python
        additional_dependencies: [ruff~=0.17.8]
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: python
        additional_dependencies: [ruff~=0.17.8]
        types_or: [python, jupyter, markdown]
