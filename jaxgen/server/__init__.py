"""OpenAI's HTTP protocol over the batch engine.

body -> `parameters.Order` -> `job.Job` -> the engine -> `job.Advance`s -> `replies` -> JSON
"""
