"""Make a calibrated int4 model, and save it."""

from argparse import ArgumentParser, Namespace

from jaxgen.checkpoints.saved import destination, saved_bytes
from jaxgen.cli.flags import load_options, read_text
from jaxgen.tuning.quantization import TOKENS, quantize


def add_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add("-o", "--output", required=True, metavar="FOLDER", help="new, empty, or a saved model")
    add("--text", metavar="FILE", help="calibrate on this, not the model's own text")
    add("--tokens", type=int, default=TOKENS, metavar="N", help="how many to use (%(default)s)")
    add("--seed", type=int, default=0, metavar="N", help="decides the text (%(default)s)")


def run(options: Namespace) -> int:
    folder = destination(options.output)  # refused now, and not after the work
    result = quantize(
        options.model,
        text=None if options.text is None else read_text(options.text),
        tokens=options.tokens,
        seed=options.seed,
        stop_tokens=options.stop_tokens or (),
        **load_options(options),
    )
    result.lm.save(options.output)
    text = options.text or "its own text"
    print(f"{'Saved':<14}{options.output}, {saved_bytes(folder) / 1e6:,.1f} MB")
    print(f"{'Calibrated':<14}on {result.tokens:,} tokens of {text}")
    print(f"{'KL':<14}{result.kl:.4f} from the original, on other tokens of that text")
    return 0
