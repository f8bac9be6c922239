"""Text to tokens and back. Nothing here imports JAX.

`folder`, `saved` and `gguf` each read one format into the `Parts` of a `Tokenizer`, which know no
file layout: a `Vocabulary`, chat templates, and the rules for BOS and stop tokens.
"""

from jaxgen.text.detokenize import Detokenizer
from jaxgen.text.folder import TOKENIZER_FILES, read_tokenizer
from jaxgen.text.saved import tokenizer_files, write_tokenizer
from jaxgen.text.tokenizer import Bos, Tokenizer

__all__ = [
    "TOKENIZER_FILES",
    "Bos",
    "Detokenizer",
    "Tokenizer",
    "read_tokenizer",
    "tokenizer_files",
    "write_tokenizer",
]
