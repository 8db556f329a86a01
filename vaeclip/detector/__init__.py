"""A model as a whole: fitting its sources on folds, calibrating them, saving it, and predicting with it."""
