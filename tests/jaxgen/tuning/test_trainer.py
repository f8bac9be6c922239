from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

import jaxgen
from jaxgen.tuning.examples import batches
from jaxgen.tuning.update import packed_loss

ADAM = optax.adam(optax.cosine_decay_schedule(3e-2, 60))


def exchange(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


CHATS = [exchange(word * count, "Ok!") for word in ("sun", "rain", "fog") for count in (1, 4, 18)]


def trainer_for(lm, optimizer=ADAM, data=CHATS, **options):
    return jaxgen.Trainer(lm, data, optimizer, **{"batch_tokens": 128} | options)


@pytest.mark.slow
def test_it_learns_a_reply_and_to_stop(tiny_int4, compilations):
    trainer = trainer_for(tiny_int4)
    trainer.train(1), compilations.clear()
    tuned = trainer.train(60)
    assert not compilations
    reply = tuned.chat([{"role": "user", "content": "snow"}], temperature=0, max_tokens=8)
    assert (reply.text, reply.finish_reason) == ("Ok!", "stop")
    assert len(trainer.losses) == 60


def test_the_packed_loss_is_that_of_each_reply_alone(tiny):
    examples = [jaxgen.chat_examples(tiny.tokenizer, chat)[0] for chat in CHATS[1:4]]
    losses = []
    for tokens, mask in examples:
        logprobs = jax.nn.log_softmax(tiny.logits(tokens))
        losses += [-logprobs[i - 1, tokens[i]] for i in np.flatnonzero(mask)]
    packed = next(batches(examples, 128, seed=0))
    loss = jax.jit(packed_loss, static_argnums=(2, 3))(tiny.model, packed, 128, False)
    assert loss == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.slow
def test_a_run_resumes_exactly(tiny_int4, tmp_path):
    whole = trainer_for(tiny_int4)
    whole.train(7)
    trainer_for(tiny_int4).train(3, checkpoints=tmp_path)
    resumed = trainer_for(tiny_int4, data=({"messages": chat, "id": 1} for chat in CHATS))
    resumed.train(0, checkpoints=tmp_path)
    assert len(resumed.losses) == 3
    resumed.train(7, checkpoints=tmp_path, save_every=5)
    assert resumed.losses == whole.losses
    jax.tree.map(np.testing.assert_array_equal, resumed.adapters, whole.adapters)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step_5", "step_7"]

    others = {"data": CHATS[1:]}, {"seed": 1}, {"optimizer": optax.sgd(1.0)}
    for change in others:
        with pytest.raises(jaxgen.CheckpointError, match=f"{next(iter(change))} changed"):
            trainer_for(tiny_int4, **change).train(9, checkpoints=tmp_path)
    (file,) = tmp_path.glob("step_7/arrays/*.msgpack")
    np.memmap(file, np.uint8, "r+")[-1] ^= 1
    with pytest.raises(jaxgen.CheckpointError, match="step_7 is damaged"):
        trainer_for(tiny_int4).train(9, checkpoints=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.MultiSteps(optax.chain(optax.add_noise(1e-9, 0.5, key=0), optax.adafactor(0.1)), 2),
    ],
    ids=["line search", "accumulation with a key"],
)
def test_other_optimizers(tiny, optimizer, tmp_path):
    adapters = jaxgen.new_adapters(tiny.model, jax.random.key(0), targets="1.mlp.down_proj")
    first, second = (trainer_for(tiny, optimizer, CHATS[:2], adapters=adapters) for _ in range(2))
    first.train(3, checkpoints=tmp_path), first.train(6), second.train(6, checkpoints=tmp_path)
    assert first.losses == second.losses
    assert first.losses[-1] < first.losses[0]


@pytest.mark.slow
def test_remat_saves_memory_and_changes_nothing(tiny_int4):
    model = tiny_int4.model
    per_layer = {name: 3 * getattr(model.config, name) for name in ("windows", "rotations")}
    model = model.replace(layers=3 * model.layers, config=replace(model.config, **per_layer))
    tokens = np.random.default_rng(0).integers(5, 200, (2, 128))

    def gradient(remat):
        def loss(norms):
            layers = [it.replace(mixer=it.mixer.replace(norm=norms)) for it in model.layers]
            return jaxgen.token_logprobs(model.replace(layers=layers), tokens, remat=remat).sum()

        norm = model.layers[0].mixer.norm
        compiled = jax.jit(jax.grad(loss)).lower(norm).compile()
        return compiled(norm).scale, compiled.memory_analysis().temp_size_in_bytes

    (kept, more), (again, less) = gradient(False), gradient(True)
    assert np.linalg.norm(again - kept) < 1e-2 * np.linalg.norm(kept)
    assert less < 0.6 * more


def test_an_address_is_not_taken_for_a_folder(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = trainer_for(tiny)
    with pytest.raises(jaxgen.CheckpointError, match="not on this machine"):
        trainer.train(0, checkpoints="scheme://bucket/run")
    with pytest.raises(jaxgen.CheckpointError, match="not on this machine"):
        jaxgen.save_adapters("scheme://bucket/run", trainer.adapters, tiny.model)
    assert not any(tmp_path.iterdir())


def test_a_diverging_run_stops(tiny_int4):
    adapters = jaxgen.new_adapters(tiny_int4.model, jax.random.key(0))
    trainer = trainer_for(tiny_int4, adapters=jax.tree.map(lambda x: x * np.nan, adapters))
    with pytest.raises(ValueError, match="loss of step 1 is nan"):
        trainer.train(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": []}, "empty"),
        ({"data": CHATS[0]}, "Example 0: It must be a list of messages"),
        ({"data": ["Plain text."]}, "for other text an Example"),
        ({"data": "chats.jsonl"}, "data must be a list"),
        ({"data": None}, "data must be a list"),
        ({"data": [{"messages": CHATS[0], "tools": [{"name": "f"}]}]}, "tools"),
        ({"data": [jaxgen.Example([5, 6], True)]}, "mask"),
        ({"data": [CHATS[0], CHATS[0][:1]]}, "Example 1: .* no reply"),
        ({"data": [exchange("x" * 600, "y")]}, "context holds 512"),
        ({"data": [jaxgen.Example([5, 6], [True, False])]}, "mask"),
        ({"batch_tokens": 8}, "batch_tokens is 8"),
        ({"optimizer": optax.adam}, "optimizer"),
        ({"adapters": {}}, "nothing to train"),
    ],
)
def test_bad_arguments(tiny, options, message):
    with pytest.raises(ValueError, match=message):
        trainer_for(tiny, **options)
