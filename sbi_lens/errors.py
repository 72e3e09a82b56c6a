"""The errors that users are expected to see."""


class InputError(ValueError):
    """Input that cannot be used. The message names the place, the cause and the remedy."""


class Stopped(SystemExit):
    """The process was told to end, and `message` says what is left of its work."""

    def __init__(self, message: str = "") -> None:
        super().__init__(143)  # as for any process that SIGTERM ends
        self.message = message


def some_of(items: list[str], most: int = 10, separator: str = ", ") -> str:
    """A list for a message, cut short if it is long."""
    rest = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return separator.join(items[:most] + rest)
