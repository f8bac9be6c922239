"""The model families, by the `model_type` in their `config.json`."""

from jaxgen_models.families.family import Family
from jaxgen_models.families.gemma import GEMMA2, GEMMA3
from jaxgen_models.families.gpt2 import GPT2
from jaxgen_models.families.llama import LLAMA, MISTRAL
from jaxgen_models.families.phi3 import PHI3
from jaxgen_models.families.qwen import QWEN2, QWEN3
from jaxgen_models.families.smollm3 import SMOLLM3

FAMILIES: dict[str, Family] = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "phi3": PHI3,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA3,
    "smollm3": SMOLLM3,
    "gpt2": GPT2,
}
