"""A base class that tells the type checker nothing."""

from typing import Any

# The base of a class that goes in front of an upstream class and uses its attributes.
Mixin: Any = object
