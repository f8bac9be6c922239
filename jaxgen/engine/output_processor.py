"""Hands sampled tokens to their requests, which detokenize them and advance their constraints."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from jaxgen.engine.programs import Logprobs
from jaxgen.engine.request import OutputQueue, Request
from jaxgen.engine.runner import ModelRunnerOutput
from jaxgen.engine.sequence import ScheduledStep, SequenceState
from jaxgen.results import TokenLogprob


class OutputProcessor:
    def __init__(self, running: Mapping[int, SequenceState]) -> None:
        """`running` is the scheduler's live mapping from slots to sequences."""
        self._running = running
        self._advanced: defaultdict[OutputQueue | None, list[Request]] = defaultdict(list)

    def process_output(self, step: ScheduledStep, output: ModelRunnerOutput) -> list[SequenceState]:
        """Returns the sequences that finished or passed their `check_length`."""
        changed = []
        entries = zip(output.slots, output.tokens, output.finish_codes, strict=True)
        for index, (slot, token, finish) in enumerate(entries):
            sequence = self._running.get(slot)
            if sequence is None or sequence.first_step > step.index:
                continue  # its sequence was released while the step was in flight
            request = sequence.request
            if request.outcome is None and not request.is_cancelled:
                logprob = None
                if output.logprobs and (count := request.sampling.logprobs) is not None:
                    logprob = _read_logprob(output.logprobs, index, token, count)
                sequence.allocation.num_cached_tokens = len(request.tokens)
                try:
                    request.add_token(token, finish, logprob)
                except Exception as error:  # its own, such as a constraint that grew too complex
                    request.outcome = error
                self._advanced[request.output_queue].append(request)
                if request.outcome is None and len(request.tokens) <= sequence.check_length:
                    continue
            changed.append(sequence)
        return changed

    def fail_requests(self, requests: Iterable[Request], error: Exception) -> None:
        for request in requests:
            request.outcome = request.outcome or error
            self._advanced[request.output_queue].append(request)

    def notify_queues(self) -> None:
        """Puts one item on each output queue whose requests advanced since the last call."""
        while self._advanced:
            output_queue, requests = self._advanced.popitem()
            if output_queue is not None:
                output_queue.put(requests)


def _read_logprob(logprobs: Logprobs, index: int, token: int, count: int) -> TokenLogprob:
    top = (array[index, :count].tolist() for array in (logprobs.top_tokens, logprobs.top_values))
    return TokenLogprob(token, float(logprobs.sampled[index]), dict(zip(*top, strict=True)))
