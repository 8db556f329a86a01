"""The training stages and calibration, free of Ray."""
