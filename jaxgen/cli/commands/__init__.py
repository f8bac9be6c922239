"""Each module is a command: its docstring is the summary, and it has `add_flags` and `run`."""
