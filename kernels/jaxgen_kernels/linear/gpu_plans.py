"""How each GPU matmul kernel divides its work. The constants were measured on an H100."""

import itertools
import math
from dataclasses import dataclass

from jaxgen_kernels.linear.gpu_layout import STRIP, TILE
from jaxgen_kernels.mosaic.launch import is_hopper, processors, shared_bytes
from jaxgen_kernels.mosaic.ptx import SLAB
from jaxgen_kernels.weight import Weight

NARROW_TOKENS = 16
"""The most for the narrow kernel, each of whose blocks reads all of the inputs."""

NORMED_TOKENS = 8
"""The most whose norm it absorbs. Past that, reading float32 costs more than another launch."""


@dataclass(frozen=True)
class NarrowPlan:
    strips: int
    """Of each team, in each part of the weight."""
    teams: int
    """In each block."""
    splits: int
    """Warpgroups in each team."""
    slabs: int
    """Of each warp, in each step."""


@dataclass(frozen=True)
class TiledPlan:
    tokens: int
    """Of each job."""
    warpgroups: int
    """That multiply, in each block. They share its tokens."""
    tiles: int
    """Of each warpgroup, in each part of the weight."""
    splits: int
    """Of the inputs, among jobs."""
    slabs: int
    """In each step of the pipeline."""
    slots: int
    """Steps that shared memory holds."""


def narrow_plan(tokens: int, weight: Weight) -> NarrowPlan:
    """One block of four warpgroups on each multiprocessor, with as few strips as allows that."""
    parts, tiles, slabs = weight.values.shape[:3]
    # Registers hold two steps of weights, and shared memory every warp's inputs and sums.
    factors = (x.shape[-1] // 2 for x in (weight.scales, weight.offsets) if x is not None)
    words = 24 if tokens <= 8 or is_hopper(weight.backend) else 18
    in_registers = words // (4 * weight.values.shape[4] + sum(factors))
    in_shared = (shared_bytes(weight.backend) // (16 * tokens) - 2 * SLAB - 32) // (4 * STRIP)
    most = max(1, min(in_registers, in_shared) // parts)
    for teams, strips in itertools.product((1, 2, 4), range(1, most + 1)):
        blocks, left_over = divmod(4 * tiles, teams * strips)
        if blocks <= processors() and not left_over:
            is_deep = 2 * strips <= most and tokens <= 8 and slabs >= 128 and slabs % 8 == 0
            return NarrowPlan(strips, teams, min(4 // teams, slabs // 4), 1 + is_deep)
    return NarrowPlan(4 // parts, 1, 1, 1)  # many small blocks, which hide each other's ends


def tiled_plan(tokens: int, weight: Weight) -> TiledPlan:
    """The one that should take the fewest cycles."""
    parts, tiles, slabs = weight.values.shape[:3]
    arrays = (x for x in (weight.values, weight.scales, weight.offsets) if x is not None)
    slab_bytes = sum(math.prod(array.shape[3:]) * array.dtype.itemsize for array in arrays)
    room, is_large = shared_bytes(weight.backend), is_hopper(weight.backend)
    depth = 2 if room > 128 << 10 else 1

    def plan(run: int, shape: tuple[int, int], splits: int) -> TiledPlan:
        warpgroups, own_tiles = shape
        step_bytes = depth * (warpgroups * parts * own_tiles * slab_bytes + 2 * run * SLAB)
        slots = min(6 if is_large else 3, room // step_bytes)
        return TiledPlan(run, warpgroups, own_tiles, splits, depth, slots)

    def fits(plan: TiledPlan) -> bool:
        left_over = tiles % (plan.warpgroups * plan.tiles), slabs % (plan.slabs * plan.splits)
        return plan.slots >= 2 and not any(left_over)

    def cycles(plan: TiledPlan) -> float:
        job_tiles = plan.warpgroups * plan.tiles
        jobs = -(-tokens // plan.tokens) * plan.splits * tiles // job_tiles
        per_slab = 120 + parts * job_tiles * (110 + 1.35 * plan.tokens)
        multiplying = -(-jobs // processors()) * (3000 + per_slab * slabs / plan.splits)
        adding_up = 3000 + plan.splits * tokens * parts * tiles * TILE / 300
        return multiplying + (adding_up if plan.splits > 1 else 0)

    runs = (32, 64, 128) if is_large else (32, 64)
    shapes = [(2, 1)] if weight.gated else [(2, 1), (3, 1), (2, 2)]
    plans = itertools.starmap(plan, itertools.product(runs, shapes, range(1, 9)))
    return min(filter(fits, plans), key=cycles)
