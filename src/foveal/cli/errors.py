"""The error that ends a command other than a server."""

from foveal.errors import FovealError


class CommandError(FovealError):
    """A command cannot go on. The message gives the remedy."""
