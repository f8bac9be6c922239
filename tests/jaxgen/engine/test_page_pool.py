"""Seeded property tests of the page pool, against a record of what each page holds."""

import random
from collections import Counter

import pytest

from jaxgen.engine.pages import PagePool


def compute_sequence(pool, tokens, salt=b""):
    allocation = pool.match_prefix(tokens, salt)
    num_matched = allocation.num_cached_tokens
    pool.allocate_pages(allocation, len(tokens))
    allocation.num_cached_tokens = len(tokens)
    pool.cache_prefix(allocation, tokens)
    pool.free_pages(allocation)
    return num_matched


@pytest.mark.parametrize("seed", range(8))
def test_matches_are_correct_and_pages_are_conserved(seed):
    rng, size = random.Random(seed), [4, 32][seed % 2]
    pool, contents, live, num_matched = PagePool(400 // size, size), {}, [], 0
    prefixes = [[rng.randrange(3) for _ in range(100)] for _ in range(3)]
    for _ in range(300):
        tokens = rng.choice(prefixes)[: rng.randrange(100)] + [rng.randrange(3)] * rng.randint(1, 9)
        salt = rng.choice([b"short", b"long"])
        allocation = pool.match_prefix(tokens, salt)
        if pool.count_missing_pages(allocation, len(tokens)) > pool.num_free_pages:
            pool.free_pages(allocation)
            pool.free_pages(live.pop(rng.randrange(len(live)))[0])
            continue
        pool.allocate_pages(allocation, len(tokens))
        if allocation.copy_source is not None:
            target = allocation.pages[allocation.num_full_pages]
            contents |= {
                (target, i): contents.get((allocation.copy_source, i)) for i in range(size)
            }
        num_matched += allocation.num_cached_tokens
        entries = {
            (allocation.pages[index // size], index % size): (salt, *tokens[: index + 1])
            for index in range(rng.randint(allocation.num_cached_tokens, len(tokens)))
        }
        contents |= dict(list(entries.items())[allocation.num_cached_tokens :])
        allocation.num_cached_tokens = len(entries)
        pool.cache_prefix(allocation, tokens)
        live.append((allocation, entries))

        assert all(entries.items() <= contents.items() for _, entries in live)
        references = Counter(page for allocation, _ in live for page in allocation.pages)
        assert len(references) + pool.num_free_pages == pool.num_pages
    assert num_matched > 2000


def test_eviction_takes_empty_pages_first_then_the_oldest_suffix():
    pool, first, second = PagePool(5, 4), [1] * 8, [2] * 8
    for tokens in first, second, [3] * 8:
        assert compute_sequence(pool, tokens) == 0
    assert pool.match_prefix(second, b"").num_cached_tokens == 8
    assert pool.match_prefix(first, b"").num_cached_tokens == 4
