"""Hashes that are the same in every process and every release."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import xxhash


def checksum(content: bytes | memoryview) -> str:
    """XXH3 reads many gigabytes a second, so checking a file costs little beside reading it."""
    return xxhash.xxh3_64_hexdigest(content)


def checksum_of_blocks(blocks: Iterable[bytes]) -> str:
    """The `checksum` of all the blocks together."""
    total = xxhash.xxh3_64()
    for block in blocks:
        total.update(block)
    return total.hexdigest()


def hash63(text: str | bytes) -> int:
    """A hash that fits an int64, for comparing millions of texts in arrays."""
    return xxhash.xxh3_64_intdigest(text if isinstance(text, bytes) else text.encode(errors="surrogatepass")) >> 1


def digest(*values: Any) -> str:
    """A short name that stands for some JSON-like values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]
