"""When a post or a known item was published."""

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vaeclip.corpus.columns import find_column

_USUAL_NAMES = (
    "timestamp createdat createdutc created createtime postedat publishedat published datepublished reviewdate "
    "claimdate datetime date time"
)
_DAY_OR_MONTH_FIRST = r"^\d{1,2}[/.-]\d{1,2}[/.-]\d{2,4}\b"  # 03/04/2020 is in March or in April
_UNIX_TIME = r"^\d{9,13}(\.\d*)?$"
_LATEST_SECONDS = 1e11  # a larger Unix time is in milliseconds
_LAST_WRITTEN_DATE = r"(?s).*\b(?P<date>[A-Z][a-z]{2,8} \d{1,2}, \d{4})"


def time_column(carried: list[str]) -> str | None:
    return next((column for name in _USUAL_NAMES.split() for column in find_column(carried, name)), None)


def parse_times(cells: pa.ChunkedArray) -> np.ndarray:
    """Seconds since 1970 in UTC. They are NaN for a cell that is blank, ambiguous or not a time."""
    import pandas as pd

    texts = pd.Series(cells.to_pylist(), dtype="string").fillna("")
    is_number = texts.str.match(_UNIX_TIME)
    numbers = texts.where(is_number).to_numpy(float, na_value=np.nan)
    # Without a year, the parser would take the present one.
    is_date = ~is_number & texts.str.contains(r"\d{4}") & ~texts.str.match(_DAY_OR_MONTH_FIRST)
    with warnings.catch_warnings(action="ignore"):  # about the names of time zones
        dates = pd.to_datetime(texts.where(is_date), format="mixed", utc=True, errors="coerce")
    seconds = (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()
    return np.where(is_number, np.where(numbers > _LATEST_SECONDS, numbers / 1000, numbers), seconds)


def times_in_texts(texts: pa.ChunkedArray) -> np.ndarray:
    """The last date in each text that is written as a quoted tweet ends: January 14, 2020."""
    return parse_times(pc.struct_field(pc.extract_regex(texts, _LAST_WRITTEN_DATE), "date"))
