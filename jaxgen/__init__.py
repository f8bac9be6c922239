"""Text generation from open language models with JAX."""

# From Python 3.15 on, each module is imported when one of its names is first used.
__lazy_modules__ = [
    "jaxgen.constraints",
    "jaxgen.display",
    "jaxgen.evaluation.perplexity",
    "jaxgen.finish",
    "jaxgen.lm",
    "jaxgen.loading",
    "jaxgen.pure.forward",
    "jaxgen.pure.loop",
    "jaxgen.pure.rows",
    "jaxgen.pure.sample",
    "jaxgen.pure.score",
    "jaxgen.pure.stop",
    "jaxgen.results",
    "jaxgen.settings",
    "jaxgen.tuning.examples",
    "jaxgen.tuning.quantization",
    "jaxgen.tuning.trainer",
    "jaxgen_kernels.self_test",
    "jaxgen_models.adapters",
    "jaxgen_models.decoder",
    "jaxgen_models.formats.files",
    "jaxgen_models.formats.peft",
]

from jaxgen.constraints import Constraint
from jaxgen.display import show
from jaxgen.evaluation.perplexity import Perplexity, perplexity
from jaxgen.finish import Finish
from jaxgen.lm import LM
from jaxgen.loading import load, load_tokenizer
from jaxgen.pure.forward import forward, new_cache
from jaxgen.pure.loop import Generation, generate
from jaxgen.pure.rows import History, Settings
from jaxgen.pure.sample import sample
from jaxgen.pure.score import token_logprobs
from jaxgen.pure.stop import stop_mask
from jaxgen.results import Completion, Explanation, GenerationError, Piece, Score, TokenLogprob
from jaxgen.settings import Sampling
from jaxgen.tuning.examples import Example, chat_examples
from jaxgen.tuning.quantization import Quantization, quantize
from jaxgen.tuning.trainer import Trainer
from jaxgen_kernels.self_test import KernelError, KernelWarning
from jaxgen_models.adapters import Adapter, new_adapters, with_adapters
from jaxgen_models.decoder import unembed
from jaxgen_models.formats.files import CheckpointError
from jaxgen_models.formats.peft import load_adapters, save_adapters

__all__ = [
    "LM",
    "Adapter",
    "CheckpointError",
    "Completion",
    "Constraint",
    "Example",
    "Explanation",
    "Finish",
    "Generation",
    "GenerationError",
    "History",
    "KernelError",
    "KernelWarning",
    "Perplexity",
    "Piece",
    "Quantization",
    "Sampling",
    "Score",
    "Settings",
    "TokenLogprob",
    "Trainer",
    "chat_examples",
    "forward",
    "generate",
    "load",
    "load_adapters",
    "load_tokenizer",
    "new_adapters",
    "new_cache",
    "perplexity",
    "quantize",
    "sample",
    "save_adapters",
    "show",
    "stop_mask",
    "token_logprobs",
    "unembed",
    "with_adapters",
]
