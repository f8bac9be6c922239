"""Hopper GEMM for bfloat16 and FP8 operands, with scales, bias, gate and residual in its epilogue.

The kernel is persistent and warp-specialized. A producer warpgroup fills a ring of shared-memory
stages with TMA, and consumer warpgroups multiply them with `wgmma`. The blocks of a cluster take
different tokens and receive the same weights by multicast. Both operands are row-major, and TMA
clips the tiles at their edges, so neither is repacked or padded.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxgen_kernels.backend import Backend
from jaxgen_kernels.linear.gpu_gemm_config import SWIZZLE_BYTES, WGMMA_ROWS, GemmConfig
from jaxgen_kernels.mosaic import launch, plgpu
from jaxgen_kernels.mosaic.layouts import MATRIX, repeated
from jaxgen_kernels.mosaic.ptx import Ref
from jaxgen_kernels.padding import widened
from jaxgen_kernels.stages import ACTIVATIONS, Activation


class Epilogue(struct.PyTreeNode):
    """Holds arrays outside the kernel, and references to them inside it."""

    token_scales: Any
    """`[tokens or more]`, or None."""
    channel_scales: Any
    """`[parts, outputs]`, or None. A gated weight has two parts."""
    bias: Any
    """`[parts, outputs]`, or None."""
    activation: Activation | None = struct.field(pytree_node=False)
    part_count: int = struct.field(pytree_node=False)


def compute_gemm(
    backend: Backend,
    config: GemmConfig,
    x: Float[Array, "tokens inputs"],
    matrix: Float[Array, "parts*outputs inputs"],
    epilogue: Epilogue,
    residual: Float[Array, "tokens outputs"] | None,
    live: Int[Array, ""] | None,
    dtype: DTypeLike,
) -> Float[Array, "tokens outputs"]:
    """`residual` must be of type `dtype`. TMA adds the result to it in place."""
    if backend.interpret and residual is not None:  # The interpreter has no reducing copy.
        return residual + compute_gemm(backend, config, x, matrix, epilogue, None, live, dtype)
    token_count, output_count = len(x), len(matrix) // epilogue.part_count
    tile_outputs = config.tile_columns // epilogue.part_count
    row_tiles = pl.cdiv(token_count, config.cluster_tokens)
    column_tiles = pl.cdiv(output_count, tile_outputs)
    padded_shape = row_tiles * config.cluster_tokens, column_tiles * tile_outputs

    def pad_vector(vector: Array | None, size: int) -> Array | None:
        return None if vector is None else widened(vector, max(size, vector.shape[-1]))

    epilogue = epilogue.replace(
        token_scales=pad_vector(epilogue.token_scales, padded_shape[0]),
        channel_scales=pad_vector(epilogue.channel_scales, padded_shape[1]),
        bias=pad_vector(epilogue.bias, padded_shape[1]),
    )
    matrix = matrix.reshape(epilogue.part_count, output_count, -1)
    output_shape = token_count, output_count
    if backend.interpret:  # The interpreter does not clip copies.
        step_inputs = config.stage_depth * SWIZZLE_BYTES // x.dtype.itemsize
        input_count = pl.cdiv(x.shape[1], step_inputs) * step_inputs
        x = widened(widened(x, input_count), padded_shape[0], 0)
        matrix = widened(widened(matrix, input_count), padded_shape[1], 1)
        output_shape = padded_shape

    cluster_count = min(row_tiles * column_tiles, launch.processors() // config.cluster_size)
    call = partial(
        launch.kernel,
        backend=backend,
        name=f"{x.dtype.name}_gemm",
        grid={"cluster": cluster_count},
        cluster={"block": config.cluster_size} if config.cluster_size > 1 else None,
        scratch=(_allocate_scratch(backend, config, epilogue.part_count, x.dtype, dtype),),
        warpgroups=config.consumer_count + 1,
    )
    body: Callable[..., None] = partial(_run_block, config, cluster_count, residual is not None)
    live = None if live is None or row_tiles == 1 else jnp.reshape(live, 1)
    operands = x, matrix, epilogue, live
    if residual is None:
        y = call(body, out_type=jax.ShapeDtypeStruct(output_shape, dtype))(*operands)
    else:
        output = jax.new_ref(residual)
        call(lambda *refs: body(*refs[:-1], output, refs[-1]), out_type=())(*operands)
        y = jax.freeze(output)
    return jnp.asarray(y[:token_count, :output_count])


def _allocate_scratch(
    backend: Backend, config: GemmConfig, part_count: int, input_dtype: Any, output_dtype: Any
) -> dict[str, Any]:
    def allocate_tiles(*shape: int, dtype: DTypeLike) -> Any:
        """Two views of the same bytes. TMA can clip only the untiled one at any row count."""
        width = SWIZZLE_BYTES // jnp.dtype(dtype).itemsize
        swizzle = plgpu.SwizzleTransform(SWIZZLE_BYTES)
        tiling = plgpu.TilingTransform((8, width))
        tiled = plgpu.SMEM((*shape, width), dtype, transforms=(tiling, swizzle))
        if backend.interpret:
            return [tiled]
        return plgpu.RefUnion(plgpu.SMEM((*shape, width), dtype, transforms=(swizzle,)), tiled)

    stages = config.stage_count, config.stage_depth
    teams = config.consumer_count if config.ping_pong else 1
    free = {"num_arrivals": config.consumer_count // teams, "num_barriers": config.stage_count}
    return {
        "x": allocate_tiles(*stages, config.block_tokens, dtype=input_dtype),
        "matrix": allocate_tiles(*stages, config.tile_columns, dtype=input_dtype),
        "output": allocate_tiles(config.consumer_count, 2, WGMMA_ROWS, dtype=output_dtype),
        "full": plgpu.Barrier(
            num_arrivals=config.stage_depth * (1 + part_count),
            num_barriers=teams * config.stage_count,
        ),
        "free": plgpu.ClusterBarrier(collective_axes=("block",), **free)
        if config.cluster_size > 1
        else plgpu.Barrier(**free),
    }


def _run_block(
    config: GemmConfig,
    cluster_count: int,
    accumulates: bool,
    x: Ref,
    matrix: Ref,
    epilogue: Epilogue,
    live: Ref | None,
    output: Ref,
    scratch: dict[str, Any],
) -> None:
    cluster, warpgroup = lax.axis_index("cluster"), lax.axis_index("warpgroup")
    block = lax.axis_index("block") if config.cluster_size > 1 else 0
    part_count, output_count, input_count = matrix.shape
    tile_outputs = config.tile_columns // part_count
    slice_inputs = SWIZZLE_BYTES // x.dtype.itemsize
    step_count = pl.cdiv(input_count, slice_inputs * config.stage_depth)
    token_count = x.shape[0] if live is None else jnp.minimum(live[0], x.shape[0])
    row_tiles = lax.div(token_count + config.cluster_tokens - 1, config.cluster_tokens)
    column_tiles = pl.cdiv(output_count, tile_outputs)
    tile_count = lax.div(row_tiles * column_tiles + cluster_count - 1 - cluster, cluster_count)
    teams = config.consumer_count if config.ping_pong else 1
    full, free = scratch["full"], scratch["free"]

    def locate_tile(iteration: Array) -> tuple[Array, Array]:
        """The first token and the first output of this block's tile."""
        index, group_tiles = iteration * cluster_count + cluster, config.group_size * column_tiles
        first_row, index = (
            lax.div(index, group_tiles) * config.group_size,
            lax.rem(index, group_tiles),
        )
        height = jnp.minimum(row_tiles - first_row, config.group_size)
        row = (first_row + lax.rem(index, height)) * config.cluster_size + block
        return row * config.block_tokens, lax.div(index, height) * tile_outputs

    def produce() -> None:
        x_stages, matrix_stages = scratch["x"][0], scratch["matrix"][0]
        # Rows past the last token are left uninitialized: their results are clipped.
        rows = min(config.block_tokens, pl.cdiv(x.shape[0], 8) * 8)
        multicast = {"collective_axes": "block"} if config.cluster_size > 1 else {}

        @pl.loop(0, tile_count)
        def _(iteration: Array) -> None:
            first_token, first_output = locate_tile(iteration)
            first_barrier = lax.rem(iteration, teams) * config.stage_count

            @pl.loop(0, step_count)
            def _(step: Array) -> None:
                position = iteration * step_count + step
                stage = lax.rem(position, config.stage_count)
                pl.when(position >= config.stage_count)(lambda: plgpu.barrier_wait(free.at[stage]))
                barrier = full.at[first_barrier + stage]
                for depth in range(config.stage_depth):
                    inputs = pl.ds((step * config.stage_depth + depth) * slice_inputs, slice_inputs)
                    for part in range(part_count):
                        source = matrix.at[part, pl.ds(first_output, tile_outputs), inputs]
                        columns = pl.ds(part * tile_outputs, tile_outputs)
                        target = matrix_stages.at[stage, depth, columns]
                        plgpu.copy_gmem_to_smem(source, target, barrier, **multicast)
                    source = x.at[pl.ds(first_token, rows), inputs]
                    plgpu.copy_gmem_to_smem(source, x_stages.at[stage, depth, :rows], barrier)

        # A block must not exit while another one in its cluster can still arrive on its barriers.
        used_stages = jnp.minimum(tile_count * step_count, config.stage_count)
        pl.loop(0, used_stages)(lambda stage: plgpu.barrier_wait(free.at[stage]))

    def consume(iteration: Array) -> None:
        first_token, first_output = locate_tile(iteration)
        first_row = 0 if config.ping_pong else warpgroup * config.tile_tokens
        first_barrier = warpgroup * config.stage_count if config.ping_pong else 0
        first_token += first_row

        def multiply(accumulator: Ref) -> Array:
            def release_stage(step: Array | int) -> None:
                stage = lax.rem(iteration * step_count + step, config.stage_count)
                plgpu.barrier_arrive(free.at[stage])

            @pl.loop(0, step_count)
            def _(step: Array) -> None:
                stage = lax.rem(iteration * step_count + step, config.stage_count)
                plgpu.barrier_wait(full.at[first_barrier + stage])
                for depth in range(config.stage_depth):
                    left = scratch["x"][-1].at[stage, depth, pl.ds(first_row, config.tile_tokens)]
                    plgpu.wgmma(accumulator, left, scratch["matrix"][-1].at[stage, depth].T)
                plgpu.wgmma_wait(config.stage_depth)
                pl.when(step > 0)(lambda: release_stage(step - 1))

            products = accumulator[...]
            release_stage(step_count - 1)
            return jnp.asarray(products)

        # Loaded before the main loop, which hides their latency.
        scales = _load_scales(config, epilogue, first_token, first_output)
        shape = config.tile_tokens, config.tile_columns
        products = pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))
        staging = [view.at[warpgroup] for view in scratch["output"]]
        origin = first_token, first_output
        _store_tile(epilogue, products, scales, staging, output, origin, accumulates)

    @pl.when(warpgroup == config.consumer_count)
    def _() -> None:
        if config.consumer_count > 1:
            plgpu.set_max_registers(40, action="decrease")
        produce()

    @pl.when(warpgroup < config.consumer_count)
    def _() -> None:
        if config.consumer_count > 1:
            plgpu.set_max_registers(232, action="increase")
        pl.loop(warpgroup if config.ping_pong else 0, tile_count, step=teams)(consume)
        plgpu.wait_smem_to_gmem(0)


def _load_vector(ref: Ref, start: Array, size: int, axis: int) -> Array:
    """`ref[start : start + size]`, laid out like `axis` of an accumulator."""
    view = ref.at[pl.ds(start, size)]
    return jnp.asarray(plgpu.load(view, layout=MATRIX.reduce(1 - axis), optimized=False))


def _load_scales(
    config: GemmConfig, epilogue: Epilogue, first_token: Array, first_output: Array
) -> tuple[Array, list[Array]] | None:
    if epilogue.channel_scales is None:
        return None
    size, parts = config.tile_columns // epilogue.part_count, range(epilogue.part_count)
    return _load_vector(epilogue.token_scales, first_token, config.tile_tokens, 0), [
        _load_vector(epilogue.channel_scales.at[part], first_output, size, 1) for part in parts
    ]


def _store_tile(
    epilogue: Epilogue,
    products: Float[Array, "tile_tokens tile_columns"],
    scales: tuple[Array, list[Array]] | None,
    staging: list[Ref],
    output: Ref,
    origin: tuple[Array, Array],
    accumulates: bool,
) -> None:
    """Applies the epilogue chunk by chunk, through two alternating shared-memory buffers."""
    tile_outputs, width = products.shape[1] // epilogue.part_count, staging[0].shape[-1]

    def finish_part(part: int, row: int, column: int) -> Array:
        y = products[row : row + WGMMA_ROWS, part * tile_outputs + column :][:, :width]
        if scales is not None:
            y *= repeated(scales[0][row : row + WGMMA_ROWS], width, 1)
            y *= repeated(scales[1][part][column : column + width], WGMMA_ROWS, 0)
        if epilogue.bias is not None:
            bias = _load_vector(epilogue.bias.at[part], origin[1] + column, width, 1)
            y += repeated(bias, WGMMA_ROWS, 0)
        return y

    rows, columns = range(0, len(products), WGMMA_ROWS), range(0, tile_outputs, width)
    for index, (row, column) in enumerate((row, column) for row in rows for column in columns):
        y = finish_part(0, row, column)
        if epilogue.activation is not None:
            y = ACTIVATIONS[epilogue.activation](y)
        if epilogue.part_count == 2:
            y *= finish_part(1, row, column)
        plgpu.wait_smem_to_gmem(min(index, 1), wait_read_only=True)
        staging[-1][index % 2] = y.astype(output.dtype)
        plgpu.commit_smem()
        target = output.at[pl.ds(origin[0] + row, WGMMA_ROWS), pl.ds(origin[1] + column, width)]
        reduction = "add" if accumulates else None
        plgpu.copy_smem_to_gmem(staging[0].at[index % 2], target, reduction_op=reduction)
