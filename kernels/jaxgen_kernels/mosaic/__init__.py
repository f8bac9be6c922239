"""What the GPU kernels stand on: operations that Pallas lacks, or has for one generation only.

There are two generations. Hopper has `wgmma` and a unit that makes copies; every other card from
Ampere on takes `mma` and `cp.async`. An operation that is written in PTX has a plain equivalent
beside it, which is what the interpreter runs.
"""

from typing import Any

import jax.experimental.mosaic.gpu.utils
import jax.experimental.pallas.mosaic_gpu

# Their signatures change from one version of JAX to the next, so they go unchecked.
plgpu: Any = jax.experimental.pallas.mosaic_gpu
mgpu: Any = jax.experimental.mosaic.gpu
utils: Any = jax.experimental.mosaic.gpu.utils
