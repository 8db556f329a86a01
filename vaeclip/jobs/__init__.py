"""One module a command. Each reads from top to bottom as its data flows."""
