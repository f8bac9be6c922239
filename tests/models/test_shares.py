"""Every head, neuron and token has one owner, whatever the counts."""

import checkpoints
import numpy as np
import pytest

from jaxgen_models.formats.config_json import parse_config
from jaxgen_models.sharding.shares import Share


def entries(share, role):
    """The entries that a shard holds, and whether it owns each."""
    spans = share.spans(role)
    held = np.concatenate([np.arange(it.start, it.start + it.size) for it in spans])
    return held, np.concatenate([np.arange(it.size) >= it.padding for it in spans])


@pytest.mark.parametrize("kv_heads", [1, 2, 3, 5, 8])
@pytest.mark.parametrize("group", [1, 3, 8])
def test_shares(kv_heads, group):
    heads = {"num_attention_heads": kv_heads * group, "num_key_value_heads": kv_heads}
    config = parse_config(checkpoints.LLAMA | heads | {"head_dim": 2, "intermediate_size": 224})
    sizes = {"out": 2 * config.heads, "down": config.hidden_width, "head": config.vocab_size}
    for shards in [*range(1, 13), 16, 64]:
        shares = [Share(config, shards, shard) for shard in range(shards)]
        assert len({share.config for share in shares}) == 1
        for role, size in sizes.items():
            held, owned = np.concatenate([entries(share, role) for share in shares], axis=1)
            assert held[owned > 0].tolist() == list(range(size))
        for role in (*sizes, "qkv", "gate_up"):
            held = np.concatenate([entries(share, role)[0] for share in shares])
            size = sizes.get(role) or config.layer_shapes[role][0]
            assert held[shares[0].sources(role)].tolist() == list(range(size))
        for share in shares:  # each query head meets its own key head
            own, held = share.config, entries(share, "qkv")[0][::2] // 2
            queries, keys, values = np.split(held, [own.heads, own.heads + own.kv_heads])
            met = np.repeat(keys - config.heads, own.heads // own.kv_heads)
            assert (queries // group).tolist() == met.tolist()
            assert (values - kv_heads).tolist() == keys.tolist()
