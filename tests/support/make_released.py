"""Writes released/: one file of each stored format, and what its writer computed from it.

The checked-in copy was written with commit 090bbe2 on `PYTHONPATH`, and is never regenerated.

python tests/support/make_released.py
"""

import json
import tempfile
from pathlib import Path

import checkpoints
import optax

import jaxgen
from jaxgen.cli import main as run_command

DIRECTORY = Path(__file__).with_name("released")
PROMPT = "A stored model."
BATCH_ROWS = [
    {"id": "first", "prompt": "ab c"},
    {"messages": [{"role": "user", "content": "hi"}], "temperature": 0},
    {"prompt": [9, 10], "seed": 4, "logit_bias": {"70": 50}, "stop": "bbb"},
    {"prompt": "ab c", "topic": "é"},
]


def run_batch_job(output_path):
    paths = DIRECTORY / "batch-input.jsonl", "-o", output_path, "--model", DIRECTORY / "dense"
    flags = "--dtype", "float32", "--temperature", "1", "--seed", "3", "--max-tokens", "6"
    return run_command(["batch", *map(str, paths), *flags])


def create_trainer():
    lm = jaxgen.load(DIRECTORY / "dense", dtype="float32")
    examples = [
        jaxgen.Example(list(range(n, n + 9)), [False] * 3 + [True] * 6) for n in (9, 50, 70)
    ]
    return jaxgen.Trainer(lm, examples, optax.adam(1e-2), batch_tokens=20)


def compute_logits(name):
    lm = jaxgen.load(DIRECTORY / name, dtype="float32", kernels="reference")
    return lm.logits(PROMPT)[-1, :32].tolist()


def remove_absolute_paths():
    """Orbax records where it wrote. A batch job hashes these files too, so this precedes it."""
    for path in DIRECTORY.rglob("commit_success.txt"):
        path.write_text(path.read_text().replace(f"{DIRECTORY.resolve()}/", ""))


def main():
    DIRECTORY.mkdir()
    with tempfile.TemporaryDirectory() as source:
        checkpoints.write_tiny(Path(source), num_hidden_layers=1)
        jaxgen.load(source).save(DIRECTORY / "dense")
        jaxgen.load(source, quantize="int4").save(DIRECTORY / "int4")
    remove_absolute_paths()
    expected = {name: compute_logits(name) for name in ("dense", "int4")}

    lines = [json.dumps(row) + "\n" for row in BATCH_ROWS]
    (DIRECTORY / "batch-input.jsonl").write_text("".join(lines))
    run_batch_job(output_path := DIRECTORY / "batch-output.jsonl")
    records = output_path.read_bytes().splitlines(keepends=True)
    expected["batch"] = sorted(map(json.loads, records), key=lambda record: record["line"])
    output_path.write_bytes(b"".join(records[:2]) + records[2][:60])  # as a killed job leaves it

    trainer = create_trainer()
    trainer.train(2, checkpoints=DIRECTORY / "training")
    remove_absolute_paths()
    trainer.train(4)
    expected["losses"] = trainer.losses
    (DIRECTORY / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
