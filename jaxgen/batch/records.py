"""The output file: a record for each input line, appended as soon as the line is done."""

import hashlib
import io
import itertools
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jaxgen.batch.lines import Line
from jaxgen.results import Completion

log = logging.getLogger("jaxgen")


class Tally:
    """What a host that does not write keeps of the records."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        """By finish reason, or "error"."""
        self.reached = 0
        self.passed: list[int] = []
        """The lines up to the one `reached` have records from before, except for these."""

    def remaining(self, lines: Iterator[Line]) -> Iterator[Line]:
        """The lines that have no record yet. `passed` is first read when the iteration starts."""
        passed = set(self.passed)
        yield from (line for line in lines if line.number > self.reached or line.number in passed)

    def write(self, line: Line, outcome: Completion | Exception) -> None:
        self.counts[outcome.finish_reason if isinstance(outcome, Completion) else "error"] += 1

    def close(self) -> None:
        pass


class Records(Tally):
    """`job` holds everything, other than its line, that decides a record; each part is hashed."""

    def __init__(self, path: Path, job: Mapping[str, object]) -> None:
        import fcntl

        super().__init__()
        self._path = path
        self._parts = {name: _digest(part) for name, part in job.items()}
        self._job = "-".join(self._parts.values())
        if path.exists() and not path.is_file():
            raise ValueError(f"The output must be a plain file, which {path} is not.")
        self._file = io.FileIO(path, "a+")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise ValueError(f"Another process is writing to {path}.") from None

    def remaining(self, lines: Iterator[Line]) -> Iterator[Line]:
        """Reads the file, and drops a record that was torn."""
        whole, opening = 0, json.dumps({"job": self._job}).encode()[:-1]
        # Lines start in order, so only those that were still running are ever passed over.
        passed: dict[int, Line] = {}

        def numbered(number: int) -> Line | None:
            while number not in passed and (line := next(lines, None)):
                passed[line.number], self.reached = line, line.number
            return passed.pop(number, None)

        with self._path.open("rb") as file:
            for text in file:
                torn = text.rstrip(b"\0")  # what a power cut can leave
                if not text.endswith(b"\n") and opening.startswith(torn[: len(opening)]):
                    break
                self._check(text, numbered)
                whole += len(text)
        self._file.truncate(whole)
        self.passed = list(passed)
        return itertools.chain(passed.values(), lines)

    def write(self, line: Line, outcome: Completion | Exception) -> None:
        record = {"job": self._job, "id": line.id, "line": line.number, "input": line.content}
        if isinstance(outcome, Completion):
            record["output"] = _described(outcome)
        else:
            record["error"] = str(outcome)
            if not self.counts["error"]:
                log.warning("Line %s is the first to fail: %s", line.number, outcome)
        # A lone surrogate becomes the escape that JSON has for it.
        text = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        try:
            while text:
                text = text[self._file.write(text) :]
        except OSError as error:
            raise OSError(
                f"Cannot write to {self._path}: {error.strerror}. Make room, then run the same "
                "command again to resume."
            ) from None
        super().write(line, outcome)

    def close(self) -> None:
        with self._file:
            os.fsync(self._file)

    def _check(self, text: bytes, numbered: Callable[[int], Line | None]) -> None:
        try:
            record = json.loads(text)
            parts = dict(zip(self._parts, record["job"].split("-"), strict=True))
            line = numbered(record["line"])
            same_input = line is not None and json.dumps(record["input"]) == json.dumps(
                line.content
            )
            self.counts["error" if "error" in record else record["output"]["finish_reason"]] += 1
        except (ValueError, LookupError, TypeError, AttributeError):
            fault = "holds something that jaxgen batch did not write"
        else:
            changed = [name for name in parts if parts[name] != self._parts[name]]
            changed += [] if same_input else ["input"]
            if not changed:
                return
            fault = f"came from a job that differs in its {' and '.join(changed)}"
        raise ValueError(f"{self._path} {fault}. It is unchanged; name another file, or remove it.")


def _described(completion: Completion) -> dict[str, Any]:
    described = {
        "text": completion.text,
        "finish_reason": completion.finish_reason,
        "stop_reason": completion.stop_reason,
        "seed": completion.seed,
        "tokens": completion.tokens,
        "prompt_length": len(completion.prompt_tokens),
    }
    if completion.logprobs is None:
        return described
    return {**described, "logprobs": list(map(asdict, completion.logprobs))}


def _digest(part: object) -> str:
    return hashlib.sha256(repr(part).encode()).hexdigest()[:8]
