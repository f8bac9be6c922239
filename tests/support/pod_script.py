"""What each host runs in test_hosts.py. It writes down its results."""

import json
import sys
from pathlib import Path

import checkpoints
import jax

import jaxgen
from jaxgen_kernels.self_test import KernelSelfTest

address, host, model, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3], Path(sys.argv[4])
options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
jax.distributed.initialize(address, 2, host, **options)
prompts = checkpoints.prompts(5)


def seeded(lm):
    return [completion.tokens for completion in lm.generate(prompts, seed=1, max_tokens=20)]


def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except ValueError as error:
        return str(error)


lm = jaxgen.load(model, dtype="float32", mesh={"data": 1, "model": 4})
own = checkpoints.write_tiny(folder / f"own{host}", rms_norm_eps=10.0 ** -(4 + host))
fresh = lm.generate(prompts[0], temperature=1, max_tokens=20)
results = {
    "seeded": seeded(lm),
    "fresh": (fresh.seed, fresh.tokens),
    "streamed": "".join(piece.text for piece in lm.stream(prompts[1], max_tokens=20)),
    "score": lm.score("a", " b c").logprob,
    "other prompts": refusal(lm.generate, ["a"] * (2 + host), temperature=1),
    "one bad prompt": refusal(lm.generate, [[5 + 10**6 * host]], temperature=1),
    "one bad score": refusal(lm.score, [5], [7 + 10**6 * host]) is not None,
    "one empty score": refusal(lm.score, "a", "b" * host),
    "other options": refusal(jaxgen.LM, lm.model, lm.tokenizer, speculate=bool(host)),
    "other weights": refusal(jaxgen.load, own, mesh={"model": 4}),
    "too small a mesh": refusal(jaxgen.load, model, mesh={"model": 2}),
    "after errors": seeded(lm),
}
lm.save(folder / "saved")
results["restored"] = seeded(
    jaxgen.load(folder / "saved", dtype="float32", mesh={"data": 2, "model": 2})
)

if host == 1:
    KernelSelfTest._run_once = lambda *_: False
faulty = jaxgen.load(model, dtype="float32", mesh={"data": 1, "model": 4}).model
results["kernels after one host's fault"] = faulty.head.backend.name, faulty.kernels.attention.name
(folder / f"{host}.json").write_text(json.dumps(results))
