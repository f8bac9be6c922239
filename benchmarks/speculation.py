"""One sequence of open-ended chat on CPU in int4, with and without a draft model.

    python benchmarks/speculation.py [--llama-cpp CHECKOUT] [--draft-model ID ...]

Rates are for the tokens after the first, over all prompts. The engines alternate on each prompt.
llama.cpp needs the targets llama-completion, llama-speculative-simple and llama-quantize, and
drafts with the first --draft-model.
"""

import argparse
import operator
import re
import time
from collections.abc import Callable
from functools import partial

import jax
import llama_cpp_tools
import numpy as np
from timing import THREADS

import jaxgen

# The constants in jaxgen/pure/drafts were fitted on other prompts.
PROMPTS = (
    "What are some good habits for sleeping better?",
    "Tell me about the history of jazz.",
    "Write a story about a robot who learns to paint.",
    "I am nervous about starting a new job. Any advice?",
    "Explain how a rainbow forms.",
    "What would change if people could live for 200 years?",
)
LLAMA_CPP_DRAFT_OPTIONS = {
    "default": (),
    "1 token": ("--spec-draft-n-max", 1),
    "p-min 0.5": ("--spec-draft-n-max", 7, "--spec-draft-p-min", 0.5),
}

Measurement = tuple[int, float]
"""A token count, and the seconds that those tokens took."""


def measure_jaxgen(
    lm: jaxgen.LM, sampling: jaxgen.Sampling, replies: dict[str, list[int]], prompt: str
) -> Measurement:
    """Exits unless the tokens equal the first reply to `prompt`, which `replies` keeps."""
    messages = [{"role": "user", "content": prompt}]
    seconds = []
    for max_tokens in 1, 1, sampling.max_tokens:  # the first call caches the prompt
        start = time.perf_counter()
        tokens = lm.chat(messages, sampling, max_tokens=max_tokens).tokens
        seconds.append(time.perf_counter() - start)
    if replies.setdefault(prompt, tokens) != tokens:
        raise SystemExit(f"Speculation changed the reply to {prompt!r}.")
    return len(tokens) - 1, seconds[2] - seconds[1]


def create_llama_cpp_engines(
    options: argparse.Namespace, tokenizer: jaxgen.Tokenizer
) -> dict[str, Callable[[str], Measurement]]:
    target = llama_cpp_tools.LlamaCpp(options)
    draft_options = argparse.Namespace(**vars(options) | {"model": options.draft_model[0]})
    draft_path = llama_cpp_tools.LlamaCpp(draft_options).gguf("int4")
    common = "-t", THREADS, "-c", 1024, "-n", options.max_tokens, "-s", 0
    top_k = 0 if options.temperature else 1  # spares greedy decoding a sort of the vocabulary
    common += "--temp", options.temperature, "--top-p", 0.95, "--top-k", top_k, "--min-p", 0

    def run_program(program: str, prompt: str, *arguments: object) -> str:
        tokens = tokenizer.encode_chat([{"role": "user", "content": prompt}])
        text = tokenizer.decode(tokens, control=True)
        return target.run(program, "int4", "-p", text, *common, *arguments)

    def measure_plain(prompt: str) -> Measurement:
        log = run_program("llama-completion", prompt, "-no-cnv")
        milliseconds, count = re.findall(r"eval time = +([\d.]+) ms / +(\d+) runs", log)[-1]
        return int(count), float(milliseconds) / 1000

    def measure_speculative(arguments: tuple, prompt: str) -> Measurement:
        draft = "--spec-type", "draft-simple", "-md", draft_path, "-td", THREADS
        log = run_program("llama-speculative-simple", prompt, *draft, *arguments)
        count, seconds = re.findall(r"decoded +(\d+) tokens in +([\d.]+) seconds", log)[-1]
        return int(count), float(seconds)

    return {"llama.cpp": measure_plain} | {
        f"llama.cpp, draft, {name}": partial(measure_speculative, arguments)
        for name, arguments in LLAMA_CPP_DRAFT_OPTIONS.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    llama_cpp_tools.add_arguments(parser, required=False)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft-model", nargs="+", default=["HuggingFaceTB/SmolLM2-135M-Instruct"])
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--max-tokens", type=int, default=128)
    options = parser.parse_args()
    plain = jaxgen.load(options.model, quantize="int4")
    create_lm = partial(jaxgen.LM, plain.model, plain.tokenizer, max_num_seqs=1)
    lms = {"jaxgen": create_lm(speculate=False), "jaxgen, n-gram": create_lm()}
    for name in options.draft_model:
        draft_model = jaxgen.load(name, quantize="int4").model
        lms[f"jaxgen, draft {name}"] = create_lm(draft_model=draft_model)
    # The worst case: with its logits negated, the draft model proposes the least likely tokens.
    negated_norm = jax.tree.map(operator.neg, draft_model.norm)
    lms["jaxgen, useless draft"] = create_lm(draft_model=draft_model.replace(norm=negated_norm))
    sampling = jaxgen.Sampling(
        temperature=options.temperature, top_p=0.95, seed=0, max_tokens=options.max_tokens
    )
    replies = {}
    engines = {name: partial(measure_jaxgen, lm, sampling, replies) for name, lm in lms.items()}
    for lm in lms.values():
        lm.warmup()
        lm.chat([{"role": "user", "content": "Name three planets."}], sampling, max_tokens=24)
    if options.llama_cpp:
        engines |= create_llama_cpp_engines(options, plain.tokenizer)

    results = np.array([[measure(prompt) for measure in engines.values()] for prompt in PROMPTS])
    prompt_rates = dict(zip(engines, np.divide(*results.T), strict=True))
    rates = dict(zip(engines, np.divide(*results.sum(0).T), strict=True))
    for name, rate in rates.items():
        baseline = name.split(",")[0]
        ratios = prompt_rates[name] / prompt_rates[baseline]
        print(
            f"{name}: {rate:.1f} tokens/s, {rate / rates[baseline]:.2f}x its plain decoding "
            f"({ratios.min():.2f} to {ratios.max():.2f} by prompt)"
        )
    print("jaxgen's tokens were identical with and without speculation.")


if __name__ == "__main__":
    main()
