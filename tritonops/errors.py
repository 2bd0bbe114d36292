"""The exception that every op raises for a wrong argument."""


class ArgumentError(ValueError, RuntimeError):
    """A wrong argument, found before anything was launched.

    PyTorch raises RuntimeError for some wrong arguments and ValueError for others. This is both, so that code
    written against an op's twin catches it.
    """
