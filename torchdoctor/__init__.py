"""Find the line at fault in a PyTorch model, with no GPU."""

TYPE_CHECKING = False  # every command starts here, and `typing` is slow to import
if TYPE_CHECKING:
    from torchdoctor.api import CheckResult, Finding, MemplanResult, UsageError, check, memplan

__version__ = "0.1.0"
__all__ = ["CheckResult", "Finding", "MemplanResult", "UsageError", "__version__", "check", "memplan"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """The API imports torch, so it waits until it is used."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import importlib

        return getattr(importlib.import_module("torchdoctor.api"), name)

    def __dir__() -> list[str]:
        return list(__all__)
