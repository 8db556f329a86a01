"""The mathematics of both papers, as plain torch."""
