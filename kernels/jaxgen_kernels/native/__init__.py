"""What CPU kernels stand on: a kernel is Python that writes LLVM IR, which XLA then calls.

`program`, `values`, `memory`, `control`: the language that kernels are written in.
`targets`, `primitives`, `functions`: instruction sets, what differs between them, and mathematics.
`multiplier`: the small matrix products of attention and of gradients.
`compiler`: from IR to machine code in this process, by way of a cache on disk.
`abi`, `threads`, `call`: XLA's calling convention, its thread pool, and the call from JAX.
`extension`: arrays that take memory only as they are written.
"""
