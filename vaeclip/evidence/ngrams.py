"""Character n-grams of the raw text, which keep the capitals and punctuation that an embedding loses."""

import re
from collections.abc import Sequence

from scipy.sparse import csr_array

from vaeclip.features import ngrams

BITS = 18
BUCKETS = 2**BITS
LONGEST = 3
_LINK = re.compile(r"https?://\S+")
_LINK_MARK, _START_MARK, _END_MARK = "\1", "\2", "\3"


def count_ngrams(texts: Sequence[str | None]) -> csr_array:
    """[N, BUCKETS]: 1 + log(count) for each n-gram of each text. A link counts as one character."""
    framed = [f"{_START_MARK}{_LINK.sub(_LINK_MARK, text)}{_END_MARK}" if text else "" for text in texts]
    return ngrams.count_ngrams(framed, range(1, LONGEST + 1), BITS)
