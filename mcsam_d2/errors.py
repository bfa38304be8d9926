"""The error for input that a user can mend."""

from collections.abc import Iterable


class InputError(Exception):
    """Bad input. The message names the file, the cause and the remedy; commands print it without a traceback."""


def some(items: Iterable[object], most: int = 5) -> str:
    """List the first few items for a message."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
