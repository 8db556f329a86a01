"""The one exception that users can cause, and the removal of credentials from messages."""

import re

_USER_INFO = re.compile(r"(?<=://)(?:[^/\s@:]*:[^\s@]*|[^/\s@]+)@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*")


def redact(text: str) -> str:
    """Drop `user:password@` and signed query strings from every URL in `text`."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


class VaeclipError(Exception):
    """A fault in the input or the settings. The message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))
