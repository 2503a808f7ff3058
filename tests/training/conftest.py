"""The model tests' fixtures."""

from tests.modeling.conftest import checkpoints, exact_and_private  # noqa: F401
