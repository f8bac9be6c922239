"""The peer: transformers in bfloat16 with a static cache, under `torch.compile` and CUDA graphs.

A bare greedy loop, which is faster than its own `generate`.
"""

import statistics
import time

import torch
import transformers
from gpu import wait_for_turn
from shapes import LLAMA_3_8B

PROMPT, DECODED = 16, 256


@torch.inference_mode()
def main(device: str = "cuda") -> None:
    config = transformers.LlamaConfig(**LLAMA_3_8B)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    cache = transformers.StaticCache(config=config, max_cache_len=PROMPT + DECODED)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        return model(tokens, past_key_values=cache, use_cache=True).logits[:, -1:].argmax(-1)

    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)

    def rate() -> float:
        cache.reset()
        token = step(torch.randint(config.vocab_size, (1, PROMPT), device=device))
        token.item()
        start = time.perf_counter()
        for _ in range(DECODED):
            token = compiled(token.clone())
        token.item()
        return DECODED / (time.perf_counter() - start)

    rate()
    wait_for_turn()
    speed = statistics.median(rate() for _ in range(3))
    print(f"transformers {transformers.__version__}, PyTorch {torch.__version__}")
    print(f"{'decode, 1 row, greedy':34}{speed:8.0f} tokens/s")


if __name__ == "__main__":
    main()
