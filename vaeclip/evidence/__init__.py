"""The sources of evidence that a detector weighs."""
