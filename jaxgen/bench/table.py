"""A benchmark's report as text, with measured and computed figures in separate columns."""

from jaxgen.bench.benchmark import Report, Result
from jaxgen.bench.verification import DRAFT_LENGTH

_ROW = "{:<14}{:>9}{:>15}  |{:>10}{:>9}{:>7}  |{:>10}{:>7}"


def format_report(report: Report) -> str:
    setup, rates = report.setup, report.peaks.flops_per_second.items()
    lines = [
        "{model}: {parameter_count:,} parameters in {num_layers} layers, {weights} weights, "
        "{kv_cache_dtype} KV cache".format_map(setup),
        "{device_count} x {device}, JAX {jax_version}. Measured peaks: ".format_map(setup)
        + f"{report.peaks.bytes_per_second / 1e9:,.0f} GB/s, "
        + ", ".join(f"{rate / 1e12:,.2f} TFLOP/s ({name})" for name, rate in rates),
        _ROW.format("", "", "", "measured", "", "", "computed", "").rstrip(),
        _ROW.format(
            "workload",
            "requests",
            "prompt/output",
            "tokens/s",
            "seconds",
            "idle",
            "roofline",
            "share",
        ),
    ]
    lines += [_format_row(result) for result in report.results if result.computed]
    for result in report.results:
        measured = result.measured
        if "ratio" in measured:
            lines.append(
                f"{result.workload} (measured): a step with {DRAFT_LENGTH} draft tokens takes "
                f"{1e3 * measured['seconds']:.2f} ms, {measured['ratio']:.3f} times a plain step"
            )
        if count := measured["compilation_count"]:
            lines.append(f"{result.workload}: the time includes {count} compilations")
    return "\n".join(lines)


def _format_row(result: Result) -> str:
    measured, computed = result.measured, result.computed
    return _ROW.format(
        result.workload,
        f"{result.num_requests:,}",
        f"{result.prompt_length}/{result.output_length}",
        f"{measured['tokens_per_second']:,.0f}",
        f"{measured['seconds']:.2f}",
        f"{measured['idle_fraction']:.1%}" if "idle_fraction" in measured else "-",
        f"{computed['roofline_tokens_per_second']:,.0f}",
        f"{computed['roofline_fraction']:.0%}",
    )
