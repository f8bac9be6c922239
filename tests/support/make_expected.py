"""Writes expected.npz: what transformers computes in float32. Run it with PyTorch installed."""

import tempfile
from pathlib import Path

import checkpoints
import numpy as np
import smollm
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(source):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(source, **options)


def logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def greedy_without_cache(model, prompt):
    tokens = list(prompt)
    for _ in range(32):
        tokens.append(int(logits(model, tokens)[-1].argmax()))
    return tokens[-32:]


def greedy(model, prompt, **options):
    settings = {"do_sample": False, "max_new_tokens": 32, "eos_token_id": -1, **options}
    tokens = torch.tensor([prompt])
    # With no mask, it would take an end-of-turn token in the prompt for padding.
    output = model.generate(tokens, attention_mask=torch.ones_like(tokens), **settings)
    return output[0, len(prompt) :].tolist()


def expected():
    for name in checkpoints.TINY:
        with tempfile.TemporaryDirectory() as folder:
            model, prompts = load(checkpoints.write_tiny(Path(folder), name)), checkpoints.prompts()
        yield f"{name}/logits", logits(model, prompts[-1])[:, checkpoints.COLUMNS]
        yield f"{name}/greedy", np.uint16([greedy_without_cache(model, p) for p in prompts])

    model, tokenizer = load(smollm.NAME), AutoTokenizer.from_pretrained(smollm.NAME)
    prompts = [tokenizer(prompt).input_ids for prompt in smollm.PROMPTS]
    yield "smollm/logits", logits(model, tokenizer(smollm.TEXT).input_ids)[:, smollm.COLUMNS]
    yield "smollm/greedy", np.uint16([greedy(model, prompt) for prompt in prompts])
    penalized = [greedy(model, prompt, repetition_penalty=1.3) for prompt in prompts]
    yield "smollm/penalized", np.uint16(penalized)

    model, tokenizer = load(smollm.GPT2), AutoTokenizer.from_pretrained(smollm.GPT2)
    yield "real-gpt2/logits", logits(model, tokenizer(smollm.TEXT).input_ids)[:, smollm.COLUMNS]
    prompts = [tokenizer(prompt).input_ids for prompt in smollm.PROMPTS[:4]]
    yield "real-gpt2/greedy", np.uint16([greedy(model, prompt) for prompt in prompts])


if __name__ == "__main__":
    with torch.inference_mode():
        np.savez_compressed(Path(__file__).with_name("expected.npz"), **dict(expected()))
