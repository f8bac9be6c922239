"""Continue a raw prompt."""

from argparse import ArgumentParser, Namespace

from jaxgen.cli.flags import add_sampling_flags, load_model, sampling
from jaxgen.cli.reply import given_text, show_reply


def add_flags(command: ArgumentParser) -> None:
    command.add_argument("prompt", help="- reads standard input")
    add_sampling_flags(command)


def run(options: Namespace) -> int:
    prompt, fields = given_text(options.prompt, "prompt"), sampling(options)
    show_reply(load_model(options), prompt, fields)
    return 0
