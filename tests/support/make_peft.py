"""Writes peft.npz: PEFT's own files, and what it computes from ours. It needs PyTorch and peft."""

import tempfile
from pathlib import Path

import adapted
import checkpoints
import numpy as np
import peft
import torch
from make_expected import load
from safetensors import safe_open

import jaxgen
from jaxgen_models.formats.peft import CONFIG_FILE, WEIGHTS_FILE

TOKENS = torch.tensor([checkpoints.prompts()[-1]])


def logits(model):
    return model(TOKENS, use_cache=False).logits[0, -8:, checkpoints.COLUMNS].detach().numpy()


def theirs(name, base, folder):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **adapted.THEIRS[name])
    model = peft.get_peft_model(load(base), config).eval()
    model.peft_config["default"].base_model_name_or_path = None
    model.save_pretrained(folder, save_embedding_layers=False)
    for file in CONFIG_FILE, WEIGHTS_FILE:
        content = (folder / file).read_bytes().replace(bytes(base), b"base")
        yield file, np.frombuffer(content, np.uint8)
    yield "logits", logits(model)

    model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    gradients = {key: it.grad for key, it in model.named_parameters() if it.requires_grad}
    yield "gradient", torch.cat([gradients[key].ravel() for key in sorted(gradients)]).numpy()


def ours(name, base, folder):
    model = jaxgen.load(base, dtype="float32").model
    jaxgen.save_adapters(folder, adapted.ours(model, adapted.OURS[name]), model)
    yield "logits", logits(peft.PeftModel.from_pretrained(load(base), folder))
    yield "config", np.array((folder / CONFIG_FILE).read_text())
    yield "names", np.array(sorted(safe_open(folder / WEIGHTS_FILE, "numpy").keys()))


def expected():
    for make, names in (theirs, adapted.THEIRS), (ours, adapted.OURS):
        for name in names:
            with tempfile.TemporaryDirectory() as base, tempfile.TemporaryDirectory() as folder:
                for key, value in make(
                    name, checkpoints.write_tiny(Path(base), name), Path(folder)
                ):
                    yield f"{make.__name__}/{name}/{key}", value


if __name__ == "__main__":
    np.savez_compressed(Path(__file__).with_name("peft.npz"), **dict(expected()))
