"""A GGUF model's tensors, as the decoder means them."""

import logging
import math

import numpy as np
from jaxtyping import Int

from jaxgen_kernels.weight import Weight
from jaxgen_models.config import Config
from jaxgen_models.families.family import Modules
from jaxgen_models.formats.files import CheckpointError
from jaxgen_models.formats.gguf.blocks import FLOAT_TYPES, QUANTIZED, decode
from jaxgen_models.formats.gguf.header import Header, Stored
from jaxgen_models.formats.tensors import ALL

ROPE_DIVISORS = "rope_freqs.weight"
ROPE_FACTORS = {f"{it}_factor": f"rope_factors_{it}.weight" for it in ("short", "long")}
"""These and the divisors belong to the configuration."""

_OUTER = {"embedding": "token_embd", "positions": "position_embd", "norm": "output_norm"}
_INNER = {
    "mixer_norm": "attn_norm",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "out": "attn_output",
    "mixer_output_norm": "post_attention_norm",
    "feed_forward_norm": "ffn_norm",
    "down": "ffn_down",
    "feed_forward_output_norm": "post_ffw_norm",
}
_INTERLEAVED = ("llama", "smollm3")
"""The families that store the two rows of each rotated pair side by side."""

log = logging.getLogger("jaxgen")


def modules_in(header: Header) -> Modules:
    def in_layer(*names: str) -> tuple[str, ...]:
        return tuple(f"blk.{{}}.{name}" for name in names)

    fused, has_gate = (f"blk.0.{it}.weight" in header.tensors for it in ("attn_qkv", "ffn_gate"))
    return {
        **{role: (name,) for role, name in _OUTER.items()},
        **{role: in_layer(name) for role, name in _INNER.items()},
        "head": ("output",),
        "qkv": in_layer("attn_qkv") if fused else in_layer("attn_q", "attn_k", "attn_v"),
        "gate_up": in_layer("ffn_gate", "ffn_up") if has_gate else in_layer("ffn_up"),
    }


class GgufTensors:
    def __init__(self, header: Header, config: Config) -> None:
        self._config, self.modules = config, modules_in(header)
        settings = ROPE_DIVISORS, *ROPE_FACTORS.values()
        self._stored = {name: it for name, it in header.tensors.items() if name not in settings}
        self.shapes = {name: stored.shape for name, stored in self._stored.items()}
        for name, shape in self.shapes.items():
            # Their sum alone would not show that two of these had changed places.
            if (rows := self._rotated_heads(name) * config.head_dim) and shape[0] < rows:
                raise header.metadata.error(f"{name} should have {rows} rows, not {shape[0]}")
        _announce_expansion(self._stored)

    def read(self, name: str, rows: slice = ALL, columns: slice = ALL) -> np.ndarray | Weight:
        stored, order = self._stored[name], self._row_order(name)
        wanted = rows if order is None else order[rows]
        if len(stored.shape) == 1:
            vector = decode(stored.type, stored.mapped(), *stored.shape)
            return np.ravel(vector.matrix() if isinstance(vector, Weight) else vector)[wanted]
        matrix = decode(stored.type, stored.mapped()[wanted], stored.shape[1])
        return matrix.part(ALL, columns) if isinstance(matrix, Weight) else matrix[:, columns]

    def _rotated_heads(self, name: str) -> int:
        heads = {"attn_q": self._config.heads, "attn_k": self._config.kv_heads}
        module = name.rpartition(".")[0].rpartition(".")[2]
        return sum(heads.values()) if module == "attn_qkv" else heads.get(module, 0)

    def _row_order(self, name: str) -> Int[np.ndarray, " rows"] | None:
        """Where each of the decoder's rows is stored, if not in its own place."""
        config, heads = self._config, self._rotated_heads(name)
        if not heads or config.family not in _INTERLEAVED:
            return None
        dim = max((2 * len(it.frequencies) for it in config.rotations if it), default=0)
        order = np.arange(self.shapes[name][0])
        pairs = order[: heads * config.head_dim].reshape(heads, -1)[:, :dim]
        pairs[:] = np.concatenate([pairs[:, 0::2], pairs[:, 1::2]], axis=1)
        return order


def _announce_expansion(tensors: dict[str, Stored]) -> None:
    """Refuses a type that cannot even be expanded."""
    others = {n: it for n, it in tensors.items() if it.type not in QUANTIZED | FLOAT_TYPES}
    examples = {stored.type: (name, stored) for name, stored in others.items()}
    for kind, (name, stored) in examples.items():
        try:
            decode(kind, stored.mapped()[:1], stored.shape[-1])
        except NotImplementedError:
            raise CheckpointError(
                f"In {stored.path}, {name} has the type {kind}, which jaxgen cannot read. Choose "
                "another quantization, such as Q4_K_M."
            ) from None
    if others:
        log.warning(
            "jaxgen has no kernel for %s, so those weights are expanded to bfloat16: %.0f MB in "
            "place of %.0f. A file of type Q4_K_M or Q4_0 stays small.",
            " or ".join(sorted(examples)),
            sum(2 * math.prod(stored.shape) for stored in others.values()) / 1e6,
            sum(stored.rows * stored.row_bytes for stored in others.values()) / 1e6,
        )
