import numpy as np

import jaxgen
from jaxgen import Finish, History, Sampling, Settings
from jaxgen.pure.rows import Pieces


def test_each_row_has_its_own_rules():
    rows = [
        ([7, 5], Sampling(stop_tokens=range(5, 200)), Finish.STOP_TOKEN),
        ([5, 7], Sampling(stop_tokens=[5]), Finish.RUNNING),
        ([7, 5], Sampling(stop_tokens=[5], max_tokens=2), Finish.STOP_TOKEN),
        ([7, 7], Sampling(stop_tokens=[5], max_tokens=2), Finish.LENGTH),
        ([7, 5], Sampling(stop_tokens=[5], min_tokens=2), Finish.RUNNING),
        ([], Sampling(stop_tokens=[9]), Finish.RUNNING),  # the prompt is [9]
        ([7, 7, 7], Sampling(), Finish.LENGTH),
    ]
    outputs, samplings, expected = zip(*rows, strict=True)
    tokens = np.array([[9, *output, 0, 0, 0][:4] for output in outputs])
    history = History(tokens, np.array([1 + len(x) for x in outputs]), np.ones(len(rows), int))
    stopped = jaxgen.stop_mask(history, Settings.of(samplings), context_length=4)
    assert tuple(stopped.finish.tolist()) == expected
    assert stopped.mask.tolist() == [code != Finish.RUNNING for code in expected]


def test_stop_strings_against_a_plain_search():
    rng, rows = np.random.default_rng(0), 1000

    def text(longest):
        return "".join(rng.choice(list("abé"), rng.integers(1, longest + 1)))

    pieces = [b"", b"\xc3", b"\xa9", b"ab" * 8, *(text(4).encode() for _ in range(12))]
    stops = [[text(7) for _ in range(rng.integers(4))] for _ in range(rows)]
    tokens, lengths = rng.integers(16, size=(rows, 12)), rng.integers(3, 13, rows)
    settings = Settings.of(
        [Sampling(stop=stop) for stop in stops], pieces=lambda: Pieces.of(pieces)
    )
    finish = jaxgen.stop_mask(History(tokens, lengths, np.full(rows, 2)), settings).finish

    def completes(row, stop):
        *earlier, newest = (pieces[token] for token in tokens[row, 2 : lengths[row]])
        before = b"".join(earlier)
        return stop in (before + newest)[max(0, len(before) - len(stop) + 1) :]

    expected = [any(completes(row, stop.encode()) for stop in stops[row]) for row in range(rows)]
    assert 100 < sum(expected) < 500
    assert (finish == Finish.STOP_STRING).tolist() == expected
