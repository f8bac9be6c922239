"""`attention` on every back end, against NumPy in float64 with no cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgen_kernels.attention import attention, attention_weights
from jaxgen_kernels.attention.reference import weighted_values
from jaxgen_kernels.backend import REFERENCE
from jaxgen_kernels.batch import Batch
from jaxgen_kernels.pages import PAGE_SIZE, Pages
from jaxgen_kernels.stages import Norm, Rope

QUANTIZED_DTYPES = {"int8": 127, "float8_e4m3fn": 448}
QUANTIZED_SLOW_SHAPES = [((15, 5), 64), ((2, 2), 96), ((3, 1), 11)]
quantized_dtypes = pytest.mark.parametrize("dtype", QUANTIZED_DTYPES)


def simulate_quantization(x, dtype):
    """`x` after quantization and dequantization along its last axis, in NumPy and float64."""
    limit = QUANTIZED_DTYPES[dtype]
    scales = np.float64((np.abs(x).max(-1, keepdims=True) / limit).astype(jnp.bfloat16))
    scaled = np.clip(x / scales, -limit, limit)
    return (np.rint(scaled) if dtype == "int8" else np.float64(scaled.astype(dtype))) * scales


class Case:
    """Rows with `cached` tokens in shuffled pages that bring `advance` more. NaN fills the rest."""

    def __init__(self, cached, advance, *, heads=(4, 2), dim=64, pairs=None, normed=False):
        rng = np.random.default_rng(0)
        self.cached, self.advance, self.heads, self.dim = cached, advance, heads, dim
        self.frequencies = 1e4 ** -np.linspace(0, 1, dim // 2 if pairs is None else pairs)
        self.norms = 1 + rng.normal(size=(2, dim)) / 4 if normed else None
        lengths = np.add(cached, advance)
        self.qkv = [rng.normal(size=(n, heads[0] + 2 * heads[1], dim)) for n in lengths]
        row_pages = max(lengths) // PAGE_SIZE + 2
        self.table = rng.permutation(len(lengths) * row_pages).reshape(-1, row_pages)

    def split(self, row):
        q, k, v = np.split(self.qkv[row], np.cumsum(self.heads), axis=1)
        pairs = len(self.frequencies)
        turn = np.exp(1j * np.arange(len(q))[:, None, None] * self.frequencies)

        def prepared(x, which):
            if self.norms is not None:
                x = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 0.1) * self.norms[which]
            turned = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * turn
            return np.concatenate([turned.real, turned.imag, x[..., 2 * pairs :]], -1)

        return prepared(q, 0), prepared(k, 1), v

    def cache(self, lengths):
        pool = np.full((2, self.table.size, PAGE_SIZE, self.heads[1], self.dim), np.nan)
        for row, length in enumerate(lengths):
            page, slot = np.divmod(np.arange(length), PAGE_SIZE)
            pool[:, self.table[row, page], slot] = np.stack(self.split(row)[1:])[:, :length]
        return pool

    def expected(self, window=None, softcap=None, pool=None):
        """With `pool`, attends over the keys and values stored there, not the exact ones."""
        outputs = []
        for row, cached in enumerate(self.cached):
            q, k, v = self.split(row)
            if pool is not None:
                k, v = pool[:, self.table[row]].reshape(2, -1, *k.shape[1:])
            k, v = (np.repeat(x, self.heads[0] // self.heads[1], axis=1) for x in (k, v))
            for position in range(cached, len(q)):
                seen = slice(max(0, position + 1 - (window or len(q))), position + 1)
                scores = np.einsum("hd,shd->hs", q[position], k[seen]) / self.dim**0.5
                weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores)
                weights /= weights.sum(-1, keepdims=True)
                outputs.append(np.einsum("hs,shd->hd", weights, v[seen]).ravel())
        return np.array(outputs)

    def operands(self, backend, dtype=None, *, decoding=False):
        dtype = dtype or (jnp.float16 if backend.name == "cpu" else jnp.bfloat16)
        fresh = np.concatenate([x[n:] for x, n in zip(self.qkv, self.cached, strict=True)])
        tokens = len(self.cached) if decoding else len(fresh) + 3
        qkv = np.full((tokens, fresh[0].size), np.nan, np.float32)
        qkv[: len(fresh)] = fresh.reshape(len(fresh), -1)
        rows = map(jnp.int32, (np.array(self.cached), np.array(self.advance), self.table))
        batch = Batch.of(*rows, tokens, decoding=decoding)
        angles = np.asarray(batch.positions)[:, None] * self.frequencies
        options = {
            "scale": self.dim**-0.5,
            "rope": Rope(jnp.float32(np.cos(angles)), jnp.float32(np.sin(angles))),
        }
        if self.norms is not None:
            options["qk_norm"] = tuple(Norm(jnp.float32(scale), 0.1) for scale in self.norms)
        pages = Pages.of(*jnp.float32(self.cache(self.cached)), backend, dtype)
        return (jnp.asarray(qkv), pages, batch), options

    def check(self, backend, dtype=None, *, decoding=False, **masks):
        operands, options = self.operands(backend, dtype, decoding=decoding)
        y, pages = attention(*operands, **options, **masks)
        expected, tolerance = self.expected(**masks), 1e-5 if dtype == jnp.float32 else 2e-2
        error = np.linalg.norm(y[: len(expected)] - expected, axis=1)
        assert np.all(error <= tolerance * np.linalg.norm(expected, axis=1))
        assert np.all(y[len(expected) :] == 0)
        written = self.cache(np.add(self.cached, self.advance))
        np.testing.assert_allclose(np.float64(pages.unpacked()), written, tolerance, tolerance)

    def check_quantized(self, backend, dtype, *, decoding=False, **masks):
        """Checks the stored keys and values, then the output given what was stored."""
        operands, options = self.operands(backend, dtype, decoding=decoding)
        y, pages = attention(*operands, **options, **masks)
        exact = self.cache(np.add(self.cached, self.advance))
        stored, is_written = np.float64(pages.unpacked()), ~np.isnan(exact[..., 0])
        assert np.isnan(stored[~is_written]).all()
        exact_vectors, stored_vectors = exact[is_written], stored[is_written]
        rounded = simulate_quantization(exact_vectors, dtype)
        # Float32 may round the other way than float64 next to a tie.
        assert np.mean(stored_vectors == rounded) > 0.99
        absmax = np.abs(exact_vectors).max(-1, keepdims=True)
        max_error = absmax / 250 if dtype == "int8" else np.abs(exact_vectors) / 16 + absmax / 1e5
        assert np.all(np.abs(stored_vectors - exact_vectors) <= max_error)

        expected = self.expected(**masks, pool=stored)
        tolerance = 2e-2 if backend.name in ("gpu", "tpu") else 2e-4
        error = np.linalg.norm(y[: len(expected)] - expected, axis=1)
        assert np.all(error <= tolerance * np.linalg.norm(expected, axis=1))
        assert np.all(y[len(expected) :] == 0)


@pytest.mark.parametrize(
    ("heads", "dim"), [((4, 2), 64), ((15, 5), 64), ((8, 1), 128), ((2, 2), 96), ((3, 1), 10)]
)
def test_prefill_and_decode_in_one_batch(backend, heads, dim):
    Case([0, 130, 7, 50], [70, 1, 0, 30], heads=heads, dim=dim).check(backend)


@pytest.mark.parametrize(("heads", "dim"), [((9, 3), 64), ((8, 2), 128), ((2, 2), 96)])
def test_decode(backend, heads, dim):
    case = Case([0, 63, 64, 300, 5], [1, 1, 1, 1, 0], heads=heads, dim=dim)
    case.check(backend, decoding=True)


@pytest.mark.parametrize("window", [4, 70])
def test_window(backend, window):
    Case([0, 150], [9, 20]).check(backend, window=window)
    Case([5, 200], [1, 1]).check(backend, window=window, decoding=True)


def test_partial_rope_norms_and_softcap(backend):
    Case([0, 80], [9, 1], pairs=12, normed=True).check(backend, softcap=1.5)
    Case([3, 80], [1, 1], pairs=12, normed=True).check(backend, softcap=1.5, decoding=True)


def test_float32_cache(backend):
    if backend.name in ("gpu", "tpu"):
        pytest.skip("float32 takes the reference on accelerators")
    Case([0, 130], [70, 1], heads=(3, 1), dim=24).check(backend, jnp.float32)


@quantized_dtypes
@pytest.mark.parametrize(
    ("heads", "dim"),
    [((4, 2), 64), *(pytest.param(*x, marks=pytest.mark.slow) for x in QUANTIZED_SLOW_SHAPES)],
)
def test_quantized_prefill_and_decode_in_one_batch(backend, dtype, heads, dim):
    Case([0, 131, 7, 50], [70, 1, 0, 30], heads=heads, dim=dim).check_quantized(backend, dtype)


@quantized_dtypes
@pytest.mark.parametrize(
    ("heads", "dim"),
    [((8, 2), 128), *(pytest.param(*x, marks=pytest.mark.slow) for x in QUANTIZED_SLOW_SHAPES)],
)
def test_quantized_decode(backend, dtype, heads, dim):
    case = Case([0, 63, 64, 300, 5], [1, 1, 1, 1, 0], heads=heads, dim=dim)
    case.check_quantized(backend, dtype, decoding=True)


@quantized_dtypes
@pytest.mark.parametrize("decoding", [False, True])
def test_quantized_with_window_softcap_and_norms(backend, dtype, decoding):
    case = Case([4, 150], [1, 1] if decoding else [9, 20], pairs=12, normed=True)
    case.check_quantized(backend, dtype, decoding=decoding, window=70, softcap=1.5)


@quantized_dtypes
def test_quantized_values_of_very_different_magnitudes(backend, dtype):
    case = Case([0, 131, 7, 50], [70, 1, 0, 30])
    for sequence in case.qkv:  # the first two are outside the range of float16
        sequence[:, -2:] *= np.resize([1e-9, 1e6, 1, 30], len(sequence))[:, None, None]
    case.check_quantized(backend, dtype)


@quantized_dtypes
def test_quantized_zero_keys_and_values_give_zeros(backend, dtype):
    (qkv, pages, batch), options = Case([0, 131, 7, 50], [70, 1, 0, 30]).operands(backend, dtype)
    y, _ = attention(qkv.at[:70].set(0), pages, batch, **options)
    assert not y[:70].any()


@quantized_dtypes
@pytest.mark.parametrize("invalid", [np.nan, np.inf])
@pytest.mark.parametrize("head", [0, 4, 6], ids=["query", "key", "value"])
def test_quantization_does_not_hide_non_finite_inputs(backend, dtype, invalid, head):
    (qkv, pages, batch), options = Case([0, 131, 7, 50], [70, 1, 0, 30]).operands(backend, dtype)
    y, _ = attention(qkv.at[70, head * 64 + 3].set(invalid), pages, batch, **options)
    assert np.flatnonzero(~np.isfinite(y).all(axis=1)).tolist() == [70]


@quantized_dtypes
def test_quantized_weights_reproduce_the_output(backend, dtype):
    case = Case([0, 131, 7, 50], [70, 1, 0, 30])
    (qkv, pages, batch), options = case.operands(backend, dtype)
    _, pages = attention(qkv, pages, batch, **options)
    y = weighted_values(attention_weights(qkv, pages, batch, **options), pages, batch, qkv)
    expected = case.expected(pool=np.float64(pages.unpacked()))
    np.testing.assert_allclose(y[: len(expected)], expected, atol=5e-4)


@pytest.mark.parametrize("dtype", ["int8", pytest.param("float8_e4m3fn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("through_weights", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_quantized_gradient_is_straight_through(backend, dtype, through_weights):
    """Where quantization is exact, the gradient must equal that of a float32 cache."""
    case = Case([0, 70], [5, 2], pairs=0)
    case.qkv = [simulate_quantization(sequence, dtype) for sequence in case.qkv]

    def compute_gradient(backend, dtype):
        (qkv, pages, batch), options = case.operands(backend, dtype)

        def compute_loss(qkv):
            y, written = attention(qkv, pages, batch, scale=options["scale"])
            if through_weights:
                weights = attention_weights(qkv, written, batch, scale=options["scale"])
                y = weighted_values(weights, written, batch, qkv)
            return jnp.sum(y**2)

        return np.asarray(jax.jit(jax.grad(compute_loss))(qkv))

    actual, expected = compute_gradient(backend, dtype), compute_gradient(REFERENCE, jnp.float32)
    tolerance = 2e-2 if backend.name in ("gpu", "tpu") else 1e-3
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("masks", [{}, {"window": 70, "softcap": 1.5}])
def test_weights_mix_the_values_into_the_result(backend, masks):
    case = Case([0, 130, 7, 50], [70, 1, 0, 30], heads=(6, 2), dim=24, normed=True)
    (qkv, pages, batch), options = case.operands(backend)
    _, pages = attention(qkv, pages, batch, **options, **masks)
    weights = np.asarray(attention_weights(qkv, pages, batch, **options, **masks))
    assert not weights[batch.live :].any()
    for token, expected in enumerate(case.expected(**masks)):
        seen, row = int(batch.positions[token]) + 1, int(batch.rows[token])
        assert not weights[token, :, seen:].any()
        values = np.repeat(case.qkv[row][:seen, -2:], 3, axis=1)
        mixed = np.einsum("hs,shd->hd", weights[token, :, :seen], values)
        np.testing.assert_allclose(mixed.ravel(), expected, atol=3e-2)


def test_gradient_and_vmap(backend):
    case = Case([0, 70], [5, 1])

    def loss(qkv, backend):
        (_, pages, batch), options = case.operands(backend)
        return jnp.sum(attention(qkv, pages, batch, **options)[0] ** 2)

    qkv = case.operands(backend)[0][0]
    both = jnp.stack([qkv, qkv / 2])
    actual = jax.vmap(jax.grad(lambda qkv: loss(qkv, backend)))(both)
    expected = np.stack([jax.grad(loss)(qkv, REFERENCE) for qkv in both])
    assert np.linalg.norm(actual - expected) < 2e-2 * np.linalg.norm(expected)


@functools.cache
def gradients(backend, dtype, is_plain):
    """Of every operand; then that of `qkv` from a loss that is far too small for float16.

    Two rows share a page, and one brings no token.
    """
    shape = {"heads": (1, 1), "dim": 26, "pairs": 12, "normed": True}
    case = Case([0, 70, 7, 64], [75, 3, 0, 30], **{"heads": (6, 2)} if is_plain else shape)
    case.table[3, 0] = case.table[1, 0]
    (qkv, pages, batch), stages = case.operands(backend, dtype)
    masks = {"scale": stages.pop("scale")} | ({} if is_plain else {"window": 40, "softcap": 1.5})
    rng = np.random.default_rng(1)
    dy = rng.normal(size=(len(qkv), case.heads[0] * case.dim))
    dcache = rng.normal(size=case.cache(case.cached).shape)

    def loss(qkv, cache, stages, dy, dcache):
        y, pages = attention(qkv, Pages.of(*cache, backend), batch, **stages, **masks)
        return jnp.vdot(y, dy) + jnp.vdot(jnp.nan_to_num(jnp.stack(pages.unpacked())), dcache)

    gradient = functools.partial(jax.jit(jax.grad(loss, (0, 1, 2))), qkv, pages.unpacked(), stages)
    return jax.tree.leaves((gradient(dy, dcache), gradient(1e-9 * dy, 0 * dcache)[0]))


@pytest.mark.slow
@pytest.mark.parametrize("is_plain", [True, False])
def test_gradient_of_every_operand(backend, is_plain):
    dtype, tolerance = (None, 2e-2) if backend.name in ("gpu", "tpu") else (jnp.float16, 1e-3)
    ours, theirs = gradients(backend, dtype, is_plain), gradients(REFERENCE, jnp.float32, is_plain)
    for actual, expected in zip(ours, map(np.float64, theirs), strict=True):
        assert np.linalg.norm(np.float64(actual) - expected) < tolerance * np.linalg.norm(expected)
