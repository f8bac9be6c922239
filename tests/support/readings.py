"""What is asked of both jaxgen and transformers, whose answers make_readings.py stores."""

from pathlib import Path

import checkpoints
import numpy as np
import smollm

FILE = Path(__file__).with_name("readings.npz")
FAMILIES = ["llama", "mistral", "longrope", "qwen3", "gemma2", "gpt2"]
TOKENS = np.random.default_rng(0).integers(5, checkpoints.VOCAB, 300).tolist()
"""More than one step takes."""
CONTEXT = 96
"""For the harness: short enough that it must cut some of the texts."""


def write_tiny(folder, name):
    room = {"n_positions": len(TOKENS)} if name == "gpt2" else {}
    return checkpoints.write_tiny(folder, name, **room)


def sampled(values):
    """A few tokens' values, each as a few random sums of all its entries."""
    rows = values[np.linspace(0, len(values) - 1, 8).astype(int)].reshape(8, -1)
    return (rows @ np.random.default_rng(0).normal(size=(rows.shape[1], 3))).astype(np.float32)


def stored(prefix):
    with np.load(FILE) as file:
        names = [name for name in file if name.startswith(f"{prefix}/")]
        return {name.partition("/")[2]: file[name] for name in names}


def task(name, documents, **settings):
    """A task of the harness that needs no download."""
    import datasets

    def dataset(**_):
        return {"test": datasets.Dataset.from_list(documents)}

    return {"task": name, "custom_dataset": dataset, "test_split": "test", **settings}


def evaluate(model, chat):
    """Every answer and every metric, for a task with each kind of request."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    texts = [smollm.TEXT, *smollm.PROMPTS[:6], "Spaces end it  ", "xab"]
    documents = [{"text": text, "label": index % 3} for index, text in enumerate(texts)]
    prompted = {"doc_to_text": "{{text}}", "doc_to_target": "label"}
    choices = {"doc_to_choice": ["a", "b c", "the sea"], "output_type": "multiple_choice"}
    rolling = {"doc_to_text": "", "doc_to_target": "text", "output_type": "loglikelihood_rolling"}
    writing = {"generation_kwargs": {"until": ["e", "T"], "max_gen_toks": 12}}
    tasks = [
        task("choices", documents, **prompted, **choices),
        task("rolling", documents, **rolling),
        task("writing", documents, **prompted | writing | {"doc_to_target": "text"}),
    ]
    manager = TaskManager(include_defaults=False)
    run = simple_evaluate(
        model, tasks=tasks, task_manager=manager, apply_chat_template=chat, bootstrap_iters=0
    )
    answers = {
        name: [row["filtered_resps"] for row in rows] for name, rows in run["samples"].items()
    }
    metrics = run["results"]["choices"]["acc,none"], run["results"]["rolling"]["bits_per_byte,none"]
    return {name: np.array(values) for name, values in (answers | {"metrics": metrics}).items()}
