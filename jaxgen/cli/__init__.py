"""The `jaxgen` command. Generated text goes to standard output, all else to standard error."""

import argparse
import difflib
import gc
import importlib
import logging
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Sequence

from jaxgen.cli import commands
from jaxgen.cli.flags import add_model_flags
from jaxgen.settings import field_meant_by
from jaxgen_kernels.self_test import KernelError

_GPU_MEMORY_FRACTION = "0.92"
"""For the commands that run large batches. JAX's default leaves a quarter of the card unused."""
_MEMORY_VARIABLES = {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"}


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser("jaxgen", description="Generate text from open language models.")
    top.add_argument("--version", action="store_true", help="show jaxgen's version, and JAX's")
    top.set_defaults(run=_describe, command=top)
    choices = top.add_subparsers(metavar="COMMAND")
    for _, name, _ in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{name}")
        summary = module.__doc__
        command = choices.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=module.run, command=command)
        add_model_flags(command)
        module.add_flags(command)
    return top


def main(arguments: Sequence[str] | None = None) -> int:
    options, unknown = parser().parse_known_args(arguments)
    if unknown:
        options.command.exit(2, f"jaxgen: {_remedy(options.command, unknown)}\n")
    if arguments is None:  # the process is ours, so collections may skip all that was imported
        gc.freeze()
        if getattr(options, "maximizes_kv_cache", False) and not _MEMORY_VARIABLES & {*os.environ}:
            os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = _GPU_MEMORY_FRACTION
    log, handler = logging.getLogger("jaxgen"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("jaxgen: %s", message)
            status: int = options.run(options)
        return status
    except BrokenPipeError:  # as with `| head`; Python would fail again flushing at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, KernelError) as error:
        log.error("jaxgen: %s", error)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        log.removeHandler(handler)


def _describe(options: argparse.Namespace) -> int:
    """What `jaxgen` does without a command."""
    if options.version:
        from importlib.metadata import version

        print(f"jaxgen {version('jaxgen')}, on JAX {version('jax')}")
    else:
        options.command.print_help()
    return 0


def _remedy(command: argparse.ArgumentParser, unknown: Sequence[str]) -> str:
    flag = next((it.partition("=")[0] for it in unknown if it.startswith("-")), None)
    if flag is None:
        return (
            f"{unknown[0]!r:.80} is one argument too many. Put a text in quotes, and a model "
            "after --model."
        )
    flags = set(re.findall(r"--[a-z-]+", command.format_help())) - {flag}
    field = field_meant_by(flag.lstrip("-")) or ""
    meant = {f"--{field.replace('_', '-')}"} & flags or difflib.get_close_matches(
        flag, flags, 1, 0.7
    )
    remedy = f"Did you mean {min(meant)}?" if meant else f"See {command.prog} --help."
    return f"There is no flag {flag} here. {remedy}"
