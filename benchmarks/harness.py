"""lm-evaluation-harness on jaxgen and on its own transformers model: results and seconds.

    python benchmarks/harness.py TEXT [--model ID] [--questions 25]

The task is made from the text: after 40 words, which of four endings of 8 words comes next?
It needs PyTorch, transformers, accelerate and lm-eval.
"""

import argparse
import time
from pathlib import Path

import datasets
import numpy as np
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from jaxgen.evaluation.harness import Harness

PASSAGE, ENDING, CHOICES = 40, 8, 4


def task(text: str, questions: int) -> dict:
    lines = [words for line in text.splitlines() if len(words := line.split()) > PASSAGE + ENDING]
    endings = [" ".join(words[PASSAGE : PASSAGE + ENDING]) for words in lines]
    rng, documents = np.random.default_rng(0), []
    for line in rng.choice(len(lines), questions, replace=False):
        others = rng.choice(np.delete(np.arange(len(lines)), line), CHOICES - 1, replace=False)
        choices = [endings[index] for index in (line, *others)]
        documents.append({"passage": " ".join(lines[line][:PASSAGE]), "choices": choices})
    return {
        "task": "endings",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(documents)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "passage",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
    }


def evaluate(model: object, task: dict, limit: int | None = None) -> tuple:
    manager, start = TaskManager(include_defaults=False), time.perf_counter()
    run = simple_evaluate(model, tasks=[task], task_manager=manager, limit=limit, bootstrap_iters=0)
    seconds = time.perf_counter() - start
    logprobs = np.array([row["filtered_resps"] for row in run["samples"]["endings"]])[..., 0]
    return seconds, run["results"]["endings"]["acc,none"], logprobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=int, default=25)
    options = parser.parse_args()
    endings, peer = (
        task(options.text.read_text(), options.questions),
        {"device": "cpu", "batch_size": 8},
    )
    models = {
        "transformers float32": lambda: HFLM(options.model, dtype="float32", **peer),
        "transformers bfloat16": lambda: HFLM(options.model, dtype="bfloat16", **peer),
        "jaxgen float32": lambda: Harness(options.model, dtype="float32"),
        "jaxgen int8": lambda: Harness(options.model, quantize="int8"),
    }
    results = {}
    for name, load in models.items():
        model = load()
        evaluate(model, endings, limit=1)  # warms it up
        results[name] = evaluate(model, endings)

    print(f"{'':22}{'seconds':>8}{'accuracy':>10}{'mean gap':>10}{'largest gap':>13}")
    for name, (seconds, accuracy, logprobs) in results.items():
        gaps = np.abs(logprobs - results["transformers float32"][2])
        print(f"{name:22}{seconds:8.2f}{accuracy:10.2f}{gaps.mean():10.5f}{gaps.max():13.5f}")


if __name__ == "__main__":
    main()
