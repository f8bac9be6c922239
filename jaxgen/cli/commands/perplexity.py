"""Measure perplexity on a text file, in llama.cpp's chunks."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial

from jaxgen.cli.flags import load_model, read_text
from jaxgen.display.card import counted
from jaxgen.evaluation.perplexity import Perplexity, perplexity
from jaxgen.loading import load


def add_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="FILE", help="plain text in UTF-8; - reads standard input")
    add("--context", type=int, default=512, metavar="N", help="tokens in a chunk (%(default)s)")
    add("--chunks", type=int, metavar="N", help="score only the first N chunks")
    add("--reference", metavar="MODEL", help="also report KL and top-1 agreement against this")
    add("--compare-bos", action="store_true", help="score with a BOS and without one")


def run(options: Namespace) -> int:
    text, lm = read_text(options.file), load_model(options)
    bos = lm.tokenizer.bos
    if options.compare_bos and bos.token is None:
        raise ValueError("This tokenizer has no BOS token, so --compare-bos has nothing to add.")
    devices = {"kernels": options.kernels, "mesh": lm.model.mesh or {"model": 1}}
    reference = load(options.reference, **devices) if options.reference else None
    measure = partial(
        perplexity, lm, text, reference=reference, context=options.context, chunks=options.chunks
    )
    for add_bos in [bos.added, not bos.added] if options.compare_bos else [bos.added]:
        result = measure(add_bos=add_bos)
        why = bos.reason if add_bos == bos.added else "for comparison"
        lines = [("BOS", f"{'added' if add_bos else 'none'}: {why}"), *_lines(result)]
        if add_bos != bos.added:
            print()
        print("\n".join(f"{label:<14}{value}" for label, value in lines), flush=True)
    return 0


def _lines(result: Perplexity) -> Iterator[tuple[str, str]]:
    yield "Scored", f"{counted(result.tokens, 'token')} in {counted(result.chunks, 'chunk')}"
    yield "Perplexity", f"{result.perplexity:.4f} +/- {result.error:.4f}"
    if result.kl is not None:
        yield "Reference", f"{result.reference_perplexity:.4f}"
        yield "KL", f"{result.kl:.5f} +/- {result.kl_error:.5f}"
        yield "Top-1", f"{result.top1:.2%} the same"
