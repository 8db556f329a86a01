"""Both papers' networks and equations, in the papers' order, as plain torch."""
