"""A file that is opened again at the same place when a read fails.

fsspec passes such a failure on, and smart_open resumes only on some protocols. Without this, one dropped connection
would restart the reading of a tar of many gigabytes.
"""

import io
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class ResumingFile(io.RawIOBase):
    def __init__(self, open_file: Callable[[], Any], retry: Callable[[Callable[[], Any]], Any]) -> None:
        """`retry` calls a function until it succeeds, or gives up with an error."""
        self.open_file, self.retry = open_file, retry
        self.file: Any = None
        self.position = 0
        self._do(lambda file: None)  # so that a missing file is noticed at once

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._do(lambda file: file.readinto(buffer))

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._do(lambda file: file.seek(offset, whence))

    def tell(self) -> int:
        return self.position

    def close(self) -> None:
        if self.file:
            self.file.close()
        super().close()

    def _do(self, action: Callable[[Any], T]) -> T:
        def attempt() -> T:
            file, self.file = self.file, None  # if the action fails, this file is not used again
            if file is None:
                file = self.open_file()
                file.seek(self.position)
            result = action(file)
            self.file, self.position = file, file.tell()
            return result

        with suppress(Exception):  # the usual case, without the cost of setting up retries
            return attempt()
        return self.retry(attempt)
