"""The step shapes that are compiled for each kind of device, and how steps are dispatched."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxgen_models.weights import Model

_MAX_FIXED_LOOP_SEQS = 4


class Bucket(NamedTuple):
    """A step of up to `num_seqs` sequences and `num_tokens` tokens, not counting draft tokens."""

    num_seqs: int
    num_tokens: int

    @property
    def is_mixed(self) -> bool:
        """Whether it holds prefill chunks as well as decode tokens."""
        return self.num_tokens > self.num_seqs


@dataclass(frozen=True)
class BucketConfig:
    decode_sizes: tuple[int, ...]
    """The sequence counts for which decode steps are compiled, ascending."""
    mixed_buckets: tuple[Bucket, ...]
    default_num_seqs: int
    """`max_num_seqs` when the user gives none and memory allows."""
    reserved_tokens: int
    """How far ahead of a sequence's length its pages are allocated."""
    pipeline_depth: int
    """Dispatches in flight at once."""
    max_decode_steps: int
    """Steps per dispatch in multi-step decode. Without cheap branches, all of them always run."""
    computes_padding: bool
    """Whether a padding token costs as much as a real one."""
    has_cheap_branches: bool
    """Whether conditionals and while loops cost nothing. A GPU reads each condition on the host."""
    chunk_sizes: tuple[int, ...]
    """The token counts of prefill steps in scoring and in the functional loop."""
    scoring_num_seqs: int
    loop_stride: int
    """Decode steps between two tests of the functional loop's condition."""

    @staticmethod
    def for_model(model: Model) -> "BucketConfig":
        return CPU_BUCKETS if model.kernels.platform == "cpu" else ACCELERATOR_BUCKETS

    @property
    def max_num_seqs(self) -> int:
        return self.decode_sizes[-1]

    @property
    def max_steps_in_flight(self) -> int:
        """Not counting the further steps of a loop that can exit early."""
        fixed_steps = self.count_fixed_steps(Bucket(1, 1), has_features=False)
        return self.pipeline_depth * fixed_steps

    @property
    def _mixed_sizes(self) -> list[int]:
        return sorted({bucket.num_seqs for bucket in self.mixed_buckets})

    def count_fixed_steps(self, bucket: Bucket, has_features: bool) -> int:
        """The steps that a dispatch always runs. `has_features` is for constraints or logprobs.

        The step of a few sequences may take an accelerator no longer than its dispatch takes the
        host, so it runs in a loop with a static trip count.
        """
        is_short = not bucket.is_mixed and bucket.num_seqs <= _MAX_FIXED_LOOP_SEQS
        is_fixed_loop = is_short and not has_features and not self.has_cheap_branches
        return self.max_decode_steps if is_fixed_loop else 1

    def list_buckets(self, num_seqs: int) -> list[Bucket]:
        """Returns the buckets that up to `num_seqs` sequences can use, largest first."""
        max_decode_size = select_bucket(self.decode_sizes, num_seqs)
        max_mixed_size = select_bucket(self._mixed_sizes, num_seqs)
        buckets = [Bucket(size, size) for size in self.decode_sizes if size <= max_decode_size]
        buckets += [bucket for bucket in self.mixed_buckets if bucket.num_seqs <= max_mixed_size]
        return sorted(buckets, reverse=True)

    def limit_sequences(self, max_num_seqs: int) -> "BucketConfig":
        """Returns a config whose largest buckets hold exactly `max_num_seqs` sequences."""
        decode_sizes = (*(size for size in self.decode_sizes if size < max_num_seqs), max_num_seqs)
        last_size = select_bucket(self._mixed_sizes, max_num_seqs)
        mixed_buckets = [
            Bucket(min(num_seqs, max_num_seqs), num_tokens)
            for num_seqs, num_tokens in self.mixed_buckets
            if num_seqs <= last_size
        ]
        if max_num_seqs > last_size:
            mixed_buckets.append(Bucket(max_num_seqs, 2 * max_num_seqs))
        return dataclasses.replace(
            self, decode_sizes=decode_sizes, mixed_buckets=tuple(mixed_buckets)
        )


def _list_buckets(token_counts: dict[int, tuple[int, ...]]) -> tuple[Bucket, ...]:
    return tuple(Bucket(size, count) for size, counts in token_counts.items() for count in counts)


# CPU kernels skip padding, so one token count per sequence count is enough. They also occupy every
# core, so host work gains nothing by overlapping with them.
CPU_BUCKETS = BucketConfig(
    decode_sizes=(1, 4, 16, 32, 128, 512, 2048),
    mixed_buckets=_list_buckets({1: (256,), 32: (256,), 128: (512,), 512: (1024,), 2048: (4096,)}),
    default_num_seqs=32,
    reserved_tokens=128,
    pipeline_depth=1,
    max_decode_steps=16,
    computes_padding=False,
    has_cheap_branches=True,
    chunk_sizes=(256,),
    scoring_num_seqs=32,
    loop_stride=1,
)
# Below about 256 tokens a step is bound by reading the weights, so coarse buckets cost little.
# A row of logits costs about a tenth of a token, so mixed buckets are coarse in `num_seqs`.
ACCELERATOR_BUCKETS = BucketConfig(
    decode_sizes=(1, 4, 16, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048),
    mixed_buckets=_list_buckets(
        {
            16: (128, 512, 2048),
            128: (512, 1024, 4096),
            512: (1024, 2048, 4096),
            1024: (2048, 4096),
            2048: (3072, 4096),
        }
    ),
    default_num_seqs=2048,
    reserved_tokens=1024,
    pipeline_depth=4,
    max_decode_steps=4,
    computes_padding=True,
    has_cheap_branches=False,
    chunk_sizes=(128, 512, 2048),
    scoring_num_seqs=64,
    loop_stride=8,
)


def select_bucket(sizes: Sequence[int], size: int) -> int:
    """Returns the first of the ascending `sizes` that holds `size`, or else the last."""
    return next((candidate for candidate in sizes if candidate >= size), sizes[-1])
