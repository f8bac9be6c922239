"""The real model that tests use, and what they ask it."""

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
COLUMNS = slice(None, None, 499)
"""The logits that are stored as expected values."""
PROMPTS = [
    "Once upon a time",
    "def fibonacci(n):",
    "The capital of Australia is",
    "Water boils at",
    "1, 1, 2, 3, 5, 8,",
    "Dear Professor Okafor,\n\n",
    "SELECT name FROM",
    "To bake a loaf of bread, first",
    "La tour Eiffel se trouve",
    "The three laws of motion are",
    "import numpy as np\n",
    "A haiku about autumn rain:",
    "In 1969, astronauts",
    "Q: Why is the sky blue?\nA:",
    "The opposite of generous is",
    "東京は日本の",
    "<|im_start|>user\nName a color.<|im_end|>\n<|im_start|>assistant\n",
    "Photosynthesis converts",
    "She opened the door and",
    "The",
]
TEXT = (
    "The lighthouse keeper climbed the stairs twice a night, once to trim the wick and once to "
    "wind the clockwork that turned the lens. In winter the supply boat came only when the sea "
    "allowed, so he kept a careful ledger of oil, flour and tea. When the light was automated in "
    "1962, he moved inland, but for years he still woke at midnight and at four, listening."
)
