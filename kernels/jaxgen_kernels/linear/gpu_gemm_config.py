"""Selects the GEMM's tile sizes and pipeline depth. The cost model is not fitted to timings."""

import itertools
from dataclasses import dataclass

import numpy as np

from jaxgen_kernels.mosaic import launch
from jaxgen_kernels.weight import Weight

SWIZZLE_BYTES = 128
"""The row length of every shared-memory tile."""
WGMMA_ROWS = 64

_TILE_MEMORY_BYTES = 224 << 10
"""Of Hopper's 227 KiB of shared memory per block; the rest holds barriers."""
_MIN_STAGES = 4
_MAX_TILE_COLUMNS = 256
_BARRIER_CYCLES = 60
_CYCLES_PER_LOADED_ROW = 3.6
"""For `SWIZZLE_BYTES` from the L2 cache, while every multiprocessor loads."""


@dataclass(frozen=True)
class GemmConfig:
    tile_tokens: int
    """Tokens per consumer: 64 or 128."""
    tile_columns: int
    """Weight rows per tile. In a gated weight, half of them are gates."""
    consumer_count: int
    cluster_size: int
    stage_count: int
    stage_depth: int = 1
    """Slices of `SWIZZLE_BYTES` along the inputs, per stage."""
    ping_pong: bool = False
    """Consumers alternate between tiles, so that one's epilogue overlaps the other's main loop."""
    group_size: int = 8
    """Token tiles that are scheduled together, so that their inputs stay in the L2 cache."""

    @property
    def block_tokens(self) -> int:
        return self.tile_tokens * (1 if self.ping_pong else self.consumer_count)

    @property
    def cluster_tokens(self) -> int:
        return self.block_tokens * self.cluster_size


def select_gemm_config(token_count: int, weight: Weight, output_dtype: np.dtype) -> GemmConfig:
    """The configuration with the lowest estimated time."""
    part_count = 1 + weight.gated
    consumer_count = 1 + (token_count > WGMMA_ROWS)
    block_tokens = WGMMA_ROWS * consumer_count

    def create_config(tile_columns: int, cluster_size: int) -> GemmConfig:
        slice_bytes = (block_tokens + tile_columns) * SWIZZLE_BYTES
        staging_bytes = consumer_count * 2 * WGMMA_ROWS * SWIZZLE_BYTES
        slice_count = (_TILE_MEMORY_BYTES - staging_bytes) // slice_bytes
        depth = max(1, slice_count // _MIN_STAGES)
        stages = slice_count // depth, depth
        return GemmConfig(WGMMA_ROWS, tile_columns, consumer_count, cluster_size, *stages)

    def estimate_cycles(config: GemmConfig) -> float:
        """Per slice of the inputs."""
        row_tiles = -(-token_count // config.cluster_tokens) * config.cluster_size
        waves = -(-row_tiles * -(-weight.shape[0] // config.tile_columns) // launch.processors())
        loaded_rows = min(token_count, block_tokens) + config.tile_columns / config.cluster_size
        wgmma_cycles = 2 * consumer_count * config.tile_columns
        return waves * (_BARRIER_CYCLES + max(wgmma_cycles, _CYCLES_PER_LOADED_ROW * loaded_rows))

    chunk_columns = part_count * SWIZZLE_BYTES // output_dtype.itemsize
    cluster_sizes = (1, 2) if token_count > block_tokens else (1,)
    shapes = itertools.product(
        range(chunk_columns, _MAX_TILE_COLUMNS + 1, chunk_columns), cluster_sizes
    )
    return min(itertools.starmap(create_config, shapes), key=estimate_cycles)
