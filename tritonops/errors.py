"""The exceptions that ops raise."""


class ArgumentError(ValueError, RuntimeError):
    """A wrong argument, found before anything was launched.

    PyTorch raises RuntimeError for some wrong arguments and ValueError for others. This is both, so that code
    written against an op's PyTorch equivalent catches it.
    """


class SanitizerError(RuntimeError):
    """A fault in a kernel, found by `interpret(sanitize=True)`."""
