"""Arrays in, arrays out: everything here works inside a caller's own `jit`."""
