"""The exceptions that ops raise."""


class ArgumentError(ValueError, RuntimeError):
    """Raised for a wrong argument, before anything is launched.

    PyTorch raises `RuntimeError` for some wrong arguments and `ValueError` for others. This is both, so that code
    written against an op's PyTorch equivalent catches it.
    """


class SanitizerError(RuntimeError):
    """Raised when `interpret(sanitize=True)` finds a fault in a kernel."""
