"""The flags that join a command to its copies on other hosts."""

from argparse import ArgumentParser, Namespace

import jax

_SILENCE_SECONDS = 30
"""A host that is not heard from for this long is taken for dead, which ends the others."""


def add_cluster_flags(command: ArgumentParser) -> None:
    add = command.add_argument_group("several hosts").add_argument
    add("--distributed", action="store_true", help="join the same command on the other hosts")
    add("--coordinator", metavar="HOST:PORT", help="host 0; found alone on Cloud TPU and Slurm")
    add("--processes", type=int, metavar="N", help="with --coordinator: how many hosts there are")
    add("--process-id", type=int, metavar="I", help="with --coordinator: this one, from 0")


def join_cluster(options: Namespace) -> None:
    given = options.coordinator, options.processes, options.process_id
    is_explicit = given != (None, None, None)
    if is_explicit and (None in given or not options.distributed):
        raise ValueError(
            "--coordinator, --processes and --process-id go together, with --distributed."
        )
    if is_explicit and not 0 <= options.process_id < options.processes:
        raise ValueError(f"--process-id must be from 0 to {options.processes - 1}.")
    if options.distributed and not jax.distributed.is_initialized():
        jax.distributed.initialize(
            *given,
            cluster_detection_method="deactivate" if is_explicit else None,
            coordinator_bind_address=options.coordinator,
            heartbeat_timeout_seconds=_SILENCE_SECONDS,
            shutdown_timeout_seconds=_SILENCE_SECONDS,
        )
