"""Tile sizes, and the VMEM that a kernel may use on each TPU generation."""

from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxgen_kernels.backend import Backend

LANES, SUBLANES = 128, 8
"""The shape of a tile of 32-bit values. A bfloat16 tile has twice the sublanes."""

_VERSION_ALIASES = {"v4 lite": "v4i", "v5 lite": "v5e", "v5": "v5p", "v6 lite": "v6e"}


def get_chip_info(backend: Backend) -> pltpu.TpuInfo:
    """JAX's description of one core of the device kind `backend.target`, attached or not."""
    version = backend.target.removeprefix("TPU").strip()
    chip = pltpu.ChipVersion(_VERSION_ALIASES.get(version, version))
    info: pltpu.TpuInfo = pltpu.get_tpu_info_for_chip(chip, 1)
    return info


def get_vmem_limit(backend: Backend) -> int:
    """The `vmem_limit_bytes` of every kernel. The remaining quarter is left to XLA."""
    return get_chip_info(backend).vmem_capacity_bytes * 3 // 4


def get_vmem_budget(backend: Backend) -> int:
    """The bytes that blocks are sized to: below the limit, since Mosaic adds its own spills."""
    return get_vmem_limit(backend) * 3 // 4


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def round_up_to_tile_rows(num_rows: int) -> int:
    """1, 2, 4 or a multiple of 8: the counts of 32-bit rows that XLA tiles without padding."""
    return min(pl.next_power_of_2(num_rows), round_up(num_rows, SUBLANES))
