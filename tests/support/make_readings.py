"""Writes readings.npz: transformers' activations and scores, and the harness's results with it.

Run it with PyTorch, accelerate and lm-eval installed.
"""

import tempfile
from pathlib import Path

import numpy as np
import readings
import smollm
import torch
from lm_eval.models.huggingface import HFLM
from make_expected import load
from transformers import AutoTokenizer


def activations(model, tokens):
    """Under jaxgen's names, with the token as the first axis."""
    found, modules = {}, {"attention": "self_attn", "mlp": "mlp", "residual": ""}

    def keep(name):
        def hook(_module, _inputs, output):
            found[name] = (output[0] if isinstance(output, tuple) else output)[0]

        return hook

    if model.config.model_type == "gpt2":
        layers, modules = model.transformer.h, modules | {"attention": "attn"}
    else:
        layers = model.model.layers
    if model.config.model_type.startswith("gemma"):
        modules |= {"attention": "post_attention_layernorm", "mlp": "post_feedforward_layernorm"}
    for index, layer in enumerate(layers):
        for point, module in modules.items():
            layer.get_submodule(module).register_forward_hook(keep(f"layers.{index}.{point}"))
    output = model(torch.tensor([tokens]), output_hidden_states=True, output_attentions=True)
    found["embedding"] = output.hidden_states[0][0]
    for index, weights in enumerate(output.attentions):
        found[f"layers.{index}.attention_weights"] = weights[0].swapaxes(0, 1)
    return {name: readings.sampled(values.numpy()) for name, values in found.items()}


def expected(folder):
    for name in readings.FAMILIES:
        model = load(readings.write_tiny(folder / name, name))
        for point, values in activations(model, readings.TOKENS).items():
            yield f"{name}/{point}", values

    model, tokenizer = load(smollm.NAME), AutoTokenizer.from_pretrained(smollm.NAME)
    tokens = tokenizer(smollm.TEXT).input_ids
    logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    yield "smollm-scores", logprobs[range(len(tokens) - 1), tokens[1:]].numpy()
    for point, values in activations(model, tokens).items():
        if point.startswith(("layers.3.", "layers.29.")):
            yield f"smollm/{point}", values

    harness = HFLM(
        str(folder / "llama"), dtype="float32", device="cpu", max_length=readings.CONTEXT
    )
    for chat in (False, True):
        for task, results in readings.evaluate(harness, chat).items():
            yield f"harness-{chat}/{task}", results


if __name__ == "__main__":
    with torch.inference_mode(), tempfile.TemporaryDirectory() as folder:
        np.savez_compressed(readings.FILE, **dict(expected(Path(folder))))
