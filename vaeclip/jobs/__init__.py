"""One module a command. Only this package imports Ray or MLflow."""
