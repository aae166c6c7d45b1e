"""The project's `[tool.torchdoctor]`: where it is, what it says, and how flags override it."""

from torchdoctor.config.pyproject import load
from torchdoctor.config.settings import Settings

__all__ = ["Settings", "load"]
