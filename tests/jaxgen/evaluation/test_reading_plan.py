"""The plan, run on a cache that stores each slot's whole prefix in place of keys and values."""

import numpy as np
import pytest

from jaxgen.evaluation.plan import Size, Text, steps
from jaxgen_kernels.pages import PAGE_SIZE


def run(texts, size):
    """Checks every step. Returns how many tokens were computed."""
    pool, outputs, computed = [{} for _ in range(size.pages)], [[] for _ in texts], 0
    for step in steps(texts, size):
        fed = sum(span.stop - span.start for span in step.spans)
        assert 0 < fed <= size.tokens
        assert len(step.spans) <= size.rows
        computed += fed
        for source, target in step.copies:
            pool[target] = dict(pool[source])
        for writes in (True, False):
            for text, start, stop, pages in step.spans:
                assert len(pages) <= size.row_pages
                prefix = texts[text].regime
                for position, token in enumerate(texts[text].tokens[:stop]):
                    prefix, page = hash((prefix, token)), pool[pages[position // PAGE_SIZE]]
                    if writes and position >= start:
                        page[position % PAGE_SIZE] = prefix
                        outputs[text].append(position)
                    assert page[position % PAGE_SIZE] == prefix
    for text, positions in zip(texts, outputs, strict=True):
        assert positions[text.first - len(text.tokens) :] == [*range(text.first, len(text.tokens))]
    return computed


@pytest.mark.parametrize("seed", range(12))
def test_every_text_sees_its_own_prefix(seed):
    rng, texts = np.random.default_rng(seed), [Text([0], 0, 0)]
    for _ in range(60):
        stem = texts[rng.integers(len(texts))].tokens
        kept = rng.choice(
            [0, PAGE_SIZE, len(stem), rng.integers(len(stem))], p=[0.1, 0.1, 0.4, 0.4]
        )
        tokens = [*stem[:kept], *rng.integers(0, 3, rng.choice([1, 5, 64, 200])).tolist()][:512]
        first = rng.choice([len(tokens) - 1, rng.integers(len(tokens))])
        texts.append(Text(tokens, int(first), int(rng.random() < 0.2)))
    run(texts, Size.holding(512, [2, 5, 32][seed % 3], [32, 256][seed % 2]))


def test_shared_prefixes_are_computed_once_across_waves():
    shots, questions, choices = [7] * 300, 40, 4
    texts = [
        Text([*shots, *[question] * 20, *[100 + choice] * 3], 319)
        for choice in range(choices)
        for question in range(10, 10 + questions)
    ]
    size = Size.holding(512, 32, 256)
    assert size.pages < len(texts)
    assert run(texts, size) == 300 + questions * (19 + choices * 4)
