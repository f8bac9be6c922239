"""Runs a model over given texts: scores, perplexity, activations, and the harness's requests."""
