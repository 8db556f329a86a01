"""Where a job runs and what records it: Ray, MLflow and the terminal."""
