"""GGUF, the format of llama.cpp: `header` reads what a file holds, and the rest interpret it."""
