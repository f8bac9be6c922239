"""Adds a saved model in the present format to saved/, with its logits. None there is ever changed.

python tests/support/make_saved.py
"""

import itertools
import tempfile
from pathlib import Path

import checkpoints
import jax
import jax.numpy as jnp
import numpy as np

import jaxgen
from jaxgen.checkpoints.saved import VERSION
from jaxgen_kernels.weight import Weight, quantize, quantize_fp8


def with_every_kind_of_weight(model):
    rng = np.random.default_rng(0)

    def shifted(weight):
        weight = quantize(weight, 4, 64)
        return weight.replace(offsets=weight.scales / 2)

    def permuted(weight):
        order = jnp.asarray(rng.permutation(weight.shape[1]), jnp.int32)
        return quantize(weight.replace(values=weight.values[:, order]), 4).replace(
            permutation=order
        )

    kinds = itertools.cycle(
        [
            lambda weight: quantize(weight, 4, 16),
            lambda weight: weight.replace(values=weight.values.astype(jnp.bfloat16)),
            shifted,
            permuted,
            lambda weight: quantize(weight, 8, 128),
        ]
    )

    def changed(node):
        return next(kinds)(node.unpacked()) if isinstance(node, Weight) else node

    model = jax.tree.map(changed, model, is_leaf=lambda node: isinstance(node, Weight))
    # Only the head: in a layer, one activation that rounds differently would change every logit.
    return model.replace(head=quantize_fp8(model.head))


def main():
    folder = Path(__file__).with_name("saved") / f"version-{VERSION}"
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as source:
        checkpoints.write_tiny(Path(source), "gemma3")
        lm = jaxgen.load(source, dtype="float32", kernels="reference", stop_tokens=["<|user|>"])
    model = with_every_kind_of_weight(lm.model)
    jaxgen.LM(model, lm.tokenizer, jaxgen.Sampling(temperature=0.5, top_k=7)).save(folder)
    wide = jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x, model)
    logits = lm.with_model(wide).logits("A prompt longer than the window.")
    np.save(folder.with_suffix(".npy"), logits[-4:])


if __name__ == "__main__":
    main()
