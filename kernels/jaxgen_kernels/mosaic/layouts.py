"""Which thread of a warpgroup holds which element of an array."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxgen_kernels.mosaic import mgpu, plgpu
from jaxgen_kernels.mosaic.ptx import Fragments

Layout = Any


def tiled(tiles: Any, warps: int, lanes: tuple[Any, ...]) -> Layout:
    """Axes count back from the end of the tiled shape, and the last one makes up a register."""
    layout = mgpu.TiledLayout(plgpu.Tiling(tiles), (warps,), lanes, -1, _check_canonical=False)
    layout = layout.canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


MATRIX = plgpu.Layout.WGMMA
"""That of the matrix units. Warp `w` holds rows `16 w + g` and `16 w + g + 8` of every 64 in its
lanes `4 g + t`, and each of those holds columns `2 t` and `2 t + 1` of every 8."""

ROWS = tiled(((4, 32), (1,)), warps=-3, lanes=(-2,))
"""A warp to a row and a lane to a column: the layout for small matrices."""


def index(shape: tuple[int, ...], axis: int, layout: Layout = MATRIX) -> Array:
    return jnp.asarray(plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout))


def full(shape: tuple[int, ...], value: float, layout: Layout = MATRIX) -> Array:
    return jnp.asarray(plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout))


def repeated(x: Array, count: int, axis: int = 1, layout: Layout = MATRIX) -> Array:
    """Along a new axis."""
    shape, old_axes = (*x.shape[:axis], count, *x.shape[axis:]), np.delete(range(x.ndim + 1), axis)
    return jnp.asarray(plgpu.layout_cast(lax.broadcast_in_dim(x, shape, old_axes.tolist()), layout))


def assembled(
    registers: Any, shape: tuple[int, ...], layout: Layout, is_signed: bool | None = None
) -> Fragments:
    """In inline code, the array of which this thread holds `registers`."""
    registers = np.array(registers, object).reshape(layout.to_mgpu().registers_shape(shape))
    return mgpu.FragmentedArray(
        _registers=registers, _layout=layout.to_mgpu(), _is_signed=is_signed
    )
