"""Speculative decoding: the proposers, the verifier and the draft length policy."""

import dataclasses
import json
from functools import partial

import checkpoints
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgen
from jaxgen import Finish, History, Sampling
from jaxgen.pure.drafts import (
    DraftLengthPolicy,
    check_draft_tokenizer,
    create_cache,
    create_proposer,
)
from jaxgen.pure.drafts import draft_model as draft_model_module
from jaxgen.pure.drafts.cost import CostModel
from jaxgen.pure.drafts.proposer import DraftRequest
from jaxgen.pure.sample import row_keys
from jaxgen.pure.step import DecodeState, StepShape, TokenMasks, step

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="compares bits, which only the CPU kernels guarantee"
)

KEY = jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(5, checkpoints.VOCAB, (4, 90))
LENGTHS = np.array([90, 3, 60, 6])
MAX_TOKENS = 38
SAMPLINGS = [
    Sampling(seed=0, temperature=0, ignore_eos=True, max_tokens=MAX_TOKENS, logprobs=2),
    Sampling(seed=1, temperature=1, top_p=0.9, frequency_penalty=0.5, max_tokens=21),
    Sampling(seed=2, temperature=0.5, repetition_penalty=0.3, max_tokens=MAX_TOKENS),
    Sampling(seed=3, temperature=1, stop_tokens=range(60), min_tokens=4, max_tokens=MAX_TOKENS),
]
PREFILL, PLAIN, SPECULATIVE = (
    StepShape(4, 256, 2),
    StepShape.for_decode(4, 2),
    StepShape.for_decode(4, 2, 7),
)

run_step = jax.jit(step, static_argnums=2)


def with_platform(model, platform):
    """With "gpu", the CPU kernels run the static control flow of an accelerator."""
    return model.replace(kernels=dataclasses.replace(model.kernels, platform=platform))


def perturb_model(model):
    """A draft model that agrees with `model` on some tokens."""
    noise = 0.3 * jax.random.normal(KEY, model.norm.scale.shape)
    return model.replace(norm=dataclasses.replace(model.norm, scale=model.norm.scale + noise))


def create_state(lm, proposer):
    """Slots 1 and 4 of six are empty, and the pages are in reverse order."""
    rows = np.array([0, 0, 1, 2, 0, 3])
    settings = lm.settings([SAMPLINGS[row] for row in rows])
    return DecodeState(
        History.of(TOKENS[rows], LENGTHS[rows], MAX_TOKENS),
        settings,
        row_keys(settings, KEY),
        jnp.array([0, Finish.LENGTH, 0, 0, Finish.LENGTH, 0]),
        jnp.zeros(6, jnp.int32),
        jnp.arange(12)[::-1].reshape(6, 2),
        create_cache(lm.model, proposer, 12),
    )


def decode_all(model, state, shapes, proposer):
    """Each slot's outputs, and its number of tokens in each step. The last of `shapes` repeats."""
    outputs, counts = [[] for _ in state.finish], []
    while state.pending_counts.any():
        shape = shapes[min(len(counts), len(shapes) - 1)]
        shape = PREFILL if state.pending_counts.max() > 1 else shape
        state, output = run_step(model, state, shape, proposer=proposer)
        output = jax.device_get(output)
        for index in np.flatnonzero(output.is_valid):
            entry = [field[index] for field in (*output.sample, output.finish)]
            top_tokens = output.top_tokens[index].tolist() if output.slot[index] == 0 else None
            outputs[output.slot[index]].append((*entry, top_tokens))
        counts.append(np.bincount(output.slot[output.is_valid], minlength=len(outputs)))
    return outputs, np.array(counts)


@pytest.fixture(autouse=True)
def _keep_every_draft_token(monkeypatch):
    """The tiny models have equal costs, so a draft model would otherwise stop at once."""
    monkeypatch.setattr(draft_model_module, "_BREAK_EVEN_RATE", 0)


@pytest.fixture(scope="module")
def plain_outputs(tiny):
    outputs, counts = decode_all(tiny.model, create_state(tiny, None), [PLAIN], None)
    assert counts.max() == 1
    assert outputs[5][-1][4] == Finish.STOP_TOKEN
    return outputs


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_the_target_as_its_own_draft_is_always_accepted(tiny, plain_outputs, platform):
    model = with_platform(tiny.model, platform)
    proposer = create_proposer(model, True, model)
    outputs, counts = decode_all(model, create_state(tiny, proposer), [SPECULATIVE], proposer)
    assert outputs == plain_outputs
    # The first speculative step shares its forward passes with reading the prompts.
    assert counts[2:5, 0].tolist() == [8, 8, 8]
    for slot_counts in counts[2:].T:
        assert (slot_counts[slot_counts > 0][:-1] == 8).all()


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_rejected_drafts_leave_the_output_unchanged(tiny, plain_outputs, platform):
    model = with_platform(tiny.model, platform)
    proposer = create_proposer(model, True, perturb_model(model))
    outputs, counts = decode_all(model, create_state(tiny, proposer), [SPECULATIVE], proposer)
    assert outputs == plain_outputs
    assert {1, 2, 3} <= set(counts[1:].ravel())


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def test_ngram_drafts_leave_the_output_unchanged(tiny, plain_outputs, platform):
    model, proposer = with_platform(tiny.model, platform), create_proposer(tiny.model, True)
    outputs, counts = decode_all(model, create_state(tiny, proposer), [SPECULATIVE], proposer)
    assert outputs == plain_outputs
    assert counts.max() > 1


def test_the_draft_cache_recovers_from_plain_steps_and_stale_pages(tiny, plain_outputs):
    model = tiny.model
    proposer = create_proposer(model, True, model)
    state = create_state(tiny, proposer)
    other = state.replace(
        history=state.history.replace(tokens=state.history.tokens.at[:, 2].set(7))
    )
    for shape in PREFILL, SPECULATIVE, SPECULATIVE:
        other, _ = run_step(model, other, shape, proposer=proposer)
    shapes = [PREFILL, SPECULATIVE, PLAIN, PLAIN, PLAIN, SPECULATIVE]
    outputs, counts = decode_all(model, state.replace(cache=other.cache), shapes, proposer)
    assert outputs == plain_outputs
    assert counts[5:7, 0].tolist() == [8, 8]


def test_the_draft_model_skips_a_long_prompt_with_few_tokens_to_generate(tiny):
    proposer = create_proposer(tiny.model, True, tiny.model)
    state = create_state(tiny, proposer)
    state = state.replace(settings=state.settings.set(max_tokens=np.full(6, 5)))
    _, counts = decode_all(tiny.model, state, [SPECULATIVE], proposer)
    assert counts[:, 0].tolist() == [1] * 5, "a prompt of 90 tokens"
    assert counts[:2, 2].tolist() == [1, 4], "a prompt of 3 tokens"


def test_a_draft_model_that_returns_nan_leaves_the_output_unchanged(tiny, plain_outputs):
    model = tiny.model
    broken = model.replace(norm=dataclasses.replace(model.norm, scale=model.norm.scale * np.nan))
    proposer = create_proposer(model, True, broken)
    outputs, counts = decode_all(model, create_state(tiny, proposer), [SPECULATIVE], proposer)
    assert outputs == plain_outputs
    assert counts.max() == 1


@pytest.mark.slow
def test_a_masked_sequence_gets_no_draft(tiny):
    model = tiny.model
    proposer = create_proposer(model, True, model)
    state, _ = run_step(model, create_state(tiny, proposer), PREFILL, proposer=proposer)
    allowed = np.ones((6, checkpoints.VOCAB), bool)
    allowed[0] = np.arange(checkpoints.VOCAB) == 77
    masks = TokenMasks(~allowed.all(1), np.packbits(allowed, axis=1, bitorder="little"))
    _, output = run_step(model, state.replace(masks=masks), SPECULATIVE, proposer=proposer)
    assert output.sample.token[output.is_valid & (output.slot == 0)].tolist() == [77]
    assert np.sum(output.is_valid & (output.slot == 3)) > 1


def generate(lm, settings, **options):
    generation = jaxgen.generate(lm.model, TOKENS, LENGTHS, settings, KEY, max_tokens=30, **options)
    return jax.tree.map(lambda array: array.tolist(), generation)


def ban_previous_token(logits, history):
    previous = jnp.take_along_axis(history.tokens, history.lengths[:, None] - 1, 1)
    return jnp.where(jnp.arange(logits.shape[1]) == previous, -jnp.inf, logits)


def test_generate_with_a_draft_model_hooks_and_a_processor(tiny):
    hooks = {"layers.0.mlp": lambda value: 0.9 * value}
    run = partial(
        generate, tiny, tiny.settings(SAMPLINGS), hooks=hooks, processor=ban_previous_token
    )
    assert run(draft_model=tiny.model) == run()


@pytest.mark.slow
def test_generate_across_the_longrope_threshold(tmp_path):
    directory = checkpoints.write_tiny(tmp_path, "longrope", original_max_position_embeddings=65)
    lm = jaxgen.load(directory, dtype="float32")
    run = partial(generate, lm, lm.settings(SAMPLINGS))
    assert run(draft_model=lm.model) == run(speculate=True) == run()


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_generate_on_a_mesh(tiny, tiny_folder):
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])
    sharded, settings = (
        jaxgen.load(tiny_folder, dtype="float32", mesh=mesh),
        tiny.settings(SAMPLINGS),
    )
    assert (
        generate(sharded, settings, draft_model=tiny.model).tokens
        == generate(tiny, settings).tokens
    )
    with pytest.raises(ValueError, match="draft_model is split into 2 shards"):
        generate(tiny, settings, draft_model=sharded.model)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_the_engine_on_a_mesh_with_a_constrained_sequence(tiny, tiny_folder, monkeypatch):
    pytest.importorskip("llguidance")
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])
    lm = jaxgen.load(tiny_folder, dtype="float32", mesh=mesh, draft_model=tiny_folder)
    num_accepted, record_output = [], DraftLengthPolicy.record_output

    def count_accepted(policy, shape, is_valid, gain):
        num_accepted.append(
            is_valid.reshape(-1, 1 + shape.draft_length, shape.num_seqs)[:, 1:].sum()
        )
        record_output(policy, shape, is_valid, gain)

    prompts = [row[:length] for row, length in zip(TOKENS, LENGTHS, strict=True)]
    samplings = [*SAMPLINGS[:3], Sampling(seed=3, temperature=1, regex="[a-f]{12}")]
    expected = [completion.tokens for completion in tiny.generate(prompts, samplings)]
    monkeypatch.setattr(DraftLengthPolicy, "record_output", count_accepted)
    assert [completion.tokens for completion in lm.generate(prompts, samplings)] == expected
    assert sum(num_accepted) > 0


@pytest.mark.slow
@pytest.mark.parametrize("padding", [-8, 24])
def test_the_heads_may_differ_in_padding(tiny, tmp_path, padding):
    directory = checkpoints.write_tiny(tmp_path, vocab_size=checkpoints.VOCAB + padding)
    run = partial(generate, tiny, tiny.settings(SAMPLINGS))
    assert run(draft_model=jaxgen.load(directory, dtype="float32").model) == run()


def test_invalid_draft_models_are_refused(tiny):
    config = dataclasses.replace(tiny.model.config, vocab_size=32000)
    with pytest.raises(ValueError, match="draft_model has vocab_size 32000, but the model has"):
        generate(tiny, tiny.settings(), draft_model=tiny.model.replace(config=config))
    with pytest.raises(ValueError, match="draft_model must be of type Model, not LM"):
        generate(tiny, tiny.settings(), draft_model=tiny)
    with pytest.raises(ValueError, match="draft_model needs speculate=True"):
        generate(tiny, tiny.settings(), draft_model=tiny.model, speculate=False)


def test_a_tokenizer_with_other_ids_is_refused(tiny, tmp_path):
    directory = checkpoints.write_tiny(tmp_path)
    check_draft_tokenizer(tiny.tokenizer, jaxgen.load_tokenizer(directory), "same")
    path = directory / "tokenizer.json"
    content = json.loads(path.read_text())
    vocab = content["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    path.write_text(json.dumps(content))
    with pytest.raises(ValueError, match=r"'swapped' must have .* is b'b' instead of b'a'"):
        check_draft_tokenizer(tiny.tokenizer, jaxgen.load_tokenizer(directory), "swapped")


def propose_ngram(model, text, max_count=7):
    history = History.of(np.int32([list(text.ljust(24, "a").encode())]), np.int32([len(text)]))
    cost = CostModel.from_model(model)
    request = DraftRequest(history, None, None, None, np.int32([max_count]), 1, 7, None, cost)
    draft, _ = create_proposer(model, True).propose(request, ())
    return bytes(token for token in draft.tokens[0].tolist() if token >= 0).decode()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a", ""),
        ("abxyz ab", ""),
        ("abcxyz abc", "x"),
        ("abcdexyzw abcde", "xyz"),
        ("abcX abcY abc", "Y "),  # the longest match includes the space
        ("1abcX2abcY3abc", "Y"),  # of equal matches, the latest
        ("xyxyxyxyxyxyxy", "xyxyxyx"),
    ],
)
def test_a_longer_ngram_match_gives_a_longer_draft(tiny, text, expected):
    assert propose_ngram(tiny.model, text) == expected


def test_ngram_drafts_respect_the_limit_and_fill_a_static_shape(tiny):
    assert propose_ngram(tiny.model, "x" * 20, max_count=4) == "xxxx"
    assert propose_ngram(with_platform(tiny.model, "gpu"), "abxyz ab") == "xyz abx"


def simulate_policy(policy, num_dispatches, num_accepted, step_cost):
    """The time per token, in plain steps, of dispatches of eight steps for one sequence."""
    total_cost = total_tokens = 0
    for _ in range(num_dispatches):
        length = policy.select_draft_length(1)
        assert length in policy.get_draft_lengths(1)
        is_valid = np.tile(np.arange(1 + length) <= num_accepted, 8)
        cost = 8 * (step_cost if length else 1)
        policy.record_output(StepShape.for_decode(1, 0, length), is_valid, is_valid.sum() - cost)
        total_cost, total_tokens = total_cost + cost, total_tokens + is_valid.sum()
    return total_cost / total_tokens


@pytest.mark.parametrize("step_cost", [1.1, 2])
def test_the_policy_bounds_the_loss_and_resumes(tiny, step_cost):
    policy = DraftLengthPolicy(tiny.model, create_proposer(tiny.model, True))
    assert 1 < simulate_policy(policy, 200, 0, step_cost) < 1.03
    assert simulate_policy(policy, 1000, 3, step_cost) < 1.05 * step_cost / 4
    assert simulate_policy(policy, 300, 0, step_cost) < 1.03


def test_the_policy_is_off_for_large_batches_and_without_a_proposer(tiny):
    assert DraftLengthPolicy(tiny.model, None).get_draft_lengths(1) == (0,)
    policy = DraftLengthPolicy(tiny.model, create_proposer(tiny.model, True))
    assert (policy.get_draft_lengths(4), policy.get_draft_lengths(32)) == ((0, 7), (0,))


def test_the_draft_length_follows_the_acceptance_rate_on_an_accelerator(tiny):
    draft = with_platform(tiny.model, "gpu")
    model = draft.replace(layers=draft.layers * 6)
    policy = DraftLengthPolicy(model, create_proposer(model, True, draft))
    simulate_policy(policy, 50, 7, 1)
    assert policy.select_draft_length(1) == 7
    simulate_policy(policy, 100, 1, 1)
    assert policy.select_draft_length(1) in (1, 3)
    assert DraftLengthPolicy(draft, create_proposer(draft, True, draft)).get_draft_lengths(1) == (
        0,
    )
