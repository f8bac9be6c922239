"""Measure throughput against this device's roofline, on random weights or on --model."""

import gc
import json
import logging
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from jaxgen.bench.benchmark import WORKLOADS, Benchmark, create_random_checkpoint
from jaxgen.bench.table import format_report
from jaxgen.cli.flags import load_options
from jaxgen_kernels.dispatch import backend_for, default_device

log = logging.getLogger("jaxgen")


def add_flags(command: ArgumentParser) -> None:
    command.set_defaults(model=None, maximizes_kv_cache=True)
    add = command.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, help="run only these")
    add("--num-layers", type=int, metavar="N", help="of the random model")
    add("--num-requests", type=int, metavar="N", help="in each offline workload")
    add("--no-trace", dest="trace", action="store_false", help="no profiler, and no idle time")
    add("--json", action="store_true", help="print one JSON object per configuration")


def run(options: Namespace) -> int:
    if options.model is not None and options.num_layers is not None:
        raise ValueError(f"--num-layers applies to random weights, not to --model {options.model}.")
    source = options.model or create_random_checkpoint(options.num_layers)
    given_options = {name: it for name, it in load_options(options).items() if it is not None}
    if options.speculate:  # the flag's default, which must not replace the benchmark's
        del given_options["speculate"]
    for precision, workloads in _plan_configurations(options):
        log.info("Loading and compiling for %s.", ", ".join(workloads))
        benchmark = Benchmark(source, workloads, options.num_requests, **precision | given_options)
        benchmark.warm_up()
        report = benchmark.run(trace=options.trace)
        text = json.dumps(asdict(report)) if options.json else format_report(report) + "\n"
        print(text, flush=True)
        del benchmark
        gc.collect()  # frees the weights and the KV cache before the next model loads
    return 0


def _plan_configurations(options: Namespace) -> list[tuple[dict[str, str], list[str]]]:
    """The options of `load` for each model, with its workloads."""
    selected = options.workloads or list(WORKLOADS)
    if options.quantize or options.dtype:
        return [({}, selected)]
    eight_bit = "fp8" if backend_for(default_device()).target == "sm90" else "int8"
    plan = [
        ({"quantize": "int4"}, ["decode", "verify", "prefill"]),
        ({"quantize": eight_bit, "kv_cache_dtype": eight_bit}, ["offline-128", "offline-1000"]),
        ({}, ["offline-128", "prefill"]),
    ]
    plan = [(precision, [it for it in names if it in selected]) for precision, names in plan]
    return [(precision, names) for precision, names in plan if names]
