"""Complete each line of a JSONL file. Run again, it resumes."""

import logging
import zlib
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TextIO

import jax

from jaxgen.batch.lines import Line, filled_lines, read_lines, request_for
from jaxgen.batch.records import Records, Tally
from jaxgen.checkpoints import open_checkpoint, sampled
from jaxgen.cli.cluster import add_cluster_flags, join_cluster
from jaxgen.cli.flags import add_sampling_flags, load_model, sampling
from jaxgen.display.card import counted
from jaxgen.engine.request import Request
from jaxgen.jobs import as_finished
from jaxgen.lm import LM
from jaxgen.progress import Progress
from jaxgen.settings import Sampling
from jaxgen.text import tokenizer_files
from jaxgen_models.formats.peft import CONFIG_FILE, WEIGHTS_FILE, open_adapters

SOME_ROWS_FAILED = 3

log = logging.getLogger("jaxgen")


def add_flags(command: ArgumentParser) -> None:
    command.set_defaults(maximizes_kv_cache=True)
    add = command.add_argument
    add("input", type=_input, metavar="IN.jsonl", help="a JSON object a line; - is standard input")
    add("-o", "--output", type=_output, required=True, metavar="OUT.jsonl", help="for the records")
    add_sampling_flags(command)
    add_cluster_flags(command)


def run(options: Namespace) -> int:
    defaults = sampling(options)
    # Bytes that are not UTF-8 then fail their own line, and no other.
    with options.input.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        join_cluster(options)
        lm = load_model(options)
        hosts, lines = lm.engine.hosts, read_lines(file)
        if jax.process_count() > 1 and not (hosts.are_several and file.seekable()):
            raise ValueError(
                "Several hosts need a mesh that spans them, and a plain file as input."
            )
        with ExitStack() as stack:
            with hosts.agreeing("input or settings") as values:
                total, job = _count(file), _job(options, defaults, lm)
                values += job, _checksum(file) if hosts.are_several else None
                records = Records(options.output, job) if hosts.is_first else Tally()
                lines = stack.enter_context(closing(records)).remaining(lines)
            counts, records.reached, records.passed = hosts.firsts(
                [records.counts, records.reached, records.passed]
            )
            records.counts = Counter(counts)
            if done := records.counts.total():
                log.info("Resuming after %s.", counted(done, "row"))
            try:
                _complete(lines, records, lm, defaults, Progress(total, done))
            except KeyboardInterrupt:
                log.info("%s written. Run again to resume.", counted(records.counts.total(), "row"))
                raise
    stopped, limited, failed = (records.counts[end] for end in ("stop", "length", "error"))
    log.info("%s stopped, %s hit their limit, %s failed.", counted(stopped, "row"), limited, failed)
    return SOME_ROWS_FAILED if failed else 0


def _input(name: str) -> Path:
    return Path("/dev/stdin" if name == "-" else name)


def _output(name: str) -> Path:
    if name == "-":
        raise ArgumentTypeError("name a file, since a job resumes from what it has written")
    return Path(name)


def _count(file: TextIO) -> int | None:
    """How many rows there are, if the file can be read twice."""
    return sum(1 for _ in _previewed(file)) if file.seekable() else None


def _checksum(file: TextIO) -> int:
    checksum = 0
    for number, text in _previewed(file):
        checksum = zlib.crc32(ascii((number, text.strip())).encode(), checksum)
    return checksum


def _previewed(file: TextIO) -> Iterator[tuple[int, str]]:
    """The lines, after which the file is back at its start."""
    yield from filled_lines(file)
    file.seek(0)


def _complete(
    lines: Iterable[Line], records: Tally, lm: LM, defaults: Sampling, progress: Progress
) -> None:
    running: dict[Request, Line] = {}

    def requests() -> Iterator[Request]:
        for line in lines:
            try:
                request = request_for(line, lm, defaults)
            except ValueError as error:
                records.write(line, error)
                progress.update(1)
            else:
                running[request] = line
                yield request

    with closing(as_finished(lm.engine, requests(), progress)) as finished:
        for request in finished:
            assert request.outcome is not None
            records.write(running.pop(request), request.outcome)


def _job(options: Namespace, defaults: Sampling, lm: LM) -> dict[str, object]:
    """By content and not by name, so that a job can move to another machine."""
    files = [*open_checkpoint(options.model, options.revision).files()]
    if options.adapter is not None:
        files += [open_adapters(options.adapter) / name for name in (CONFIG_FILE, WEIGHTS_FILE)]
    # Omitted by default, so that outputs written before the option existed still resume.
    kv_cache_dtype = [options.kv_cache_dtype] if options.kv_cache_dtype else []
    return {
        "model": list(map(sampled, files)),
        "precision": (options.quantize, options.dtype, *kv_cache_dtype),
        "tokenizer or template": tokenizer_files(lm.tokenizer),
        "sampling settings": (defaults, lm.recommended, options.cache_tokens),
    }
