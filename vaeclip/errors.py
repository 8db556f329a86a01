"""The one exception that users can cause, and what is taken out of a message before anyone sees it."""

import re

_USER_INFO = re.compile(r"(?<=://)(?:[^/\s@:]*:[^\s@]*|[^/\s@]+)@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*")
# Control characters other than tab and line feed, and the marks that reverse the direction of text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def redact(text: str) -> str:
    """Drop `user:password@` and signed query strings from every URL in `text`."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


def printable(text: str) -> str:
    """`text` without credentials, and with every character that a terminal would obey spelt out, as in `\\x1b`."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), redact(text))


class VaeclipError(Exception):
    """A fault in the input or the settings. The message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class DamagedFile(VaeclipError):
    """A file of an output is missing, or no longer holds what was written."""

    @classmethod
    def at(cls, url: str, cause: object = "its checksum differs") -> "DamagedFile":
        return cls(f"{url} is missing or damaged ({cause}). Run the command that wrote it again to repair it.")
