"""Continuous batching: InputProcessor -> Scheduler -> ModelRunner -> OutputProcessor."""
