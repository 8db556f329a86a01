"""What an evaluation adds to its usual figures."""

from vaeclip.settings import Heading, Settings


class ReportSettings(Settings):
    heading = Heading.EVALUATION

    slice_by: str | None = None
    """A column to break the metrics down by. Numbers are cut into quartiles."""
    against: str | None = None
    """Another model, to report the paired difference from."""
