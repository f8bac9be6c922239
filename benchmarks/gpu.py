"""The one GPU check: tests, agreement with the reference path, then timings beside the peers.

    python benchmarks/gpu.py [--skip PART ...]

It needs no network, but an 80 GB card, and PyTorch with CUDA and transformers for the peers.
Parts compile side by side, as far as memory allows; then they are timed one at a time.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
READY = "ready to be timed"
_OFF_GPU = "-k", "not (test_native or test_tpu or test_gpu_compile or test_text)"
STAGED = {  # the share of the card's memory that JAX takes, and the command
    "transformers": (0, "gpu_transformers.py"),
    "int4": (0.26, "gpu_model.py", "--quantize", "int4"),
    "bf16": (0.42, "gpu_model.py"),
}
EXCLUSIVE = {  # the commands that run alone, with all of the card's memory
    "offline": ("-m", "jaxgen", "bench", "--workloads", "offline-128", "offline-1000"),
    "matmul": (HERE / "gpu_matmul.py",),
}


def wait_for_turn() -> None:
    """Called by a part once it has compiled. Run by hand, it goes straight on."""
    if os.environ.get("JAXGEN_BENCHMARK_STAGED"):
        print(READY, flush=True)
        input()


def start(*arguments: object, staged: bool = False, share: float = 0) -> subprocess.Popen[str]:
    paths = [HERE.parent, HERE.parent / "models", HERE.parent / "kernels"]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "true" if share else "false",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": str(share or 0.75),
        "JAXGEN_BENCHMARK_STAGED": "1" if staged else "",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE} if staged else {}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=HERE.parent, env=environment, text=True, **pipes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip", nargs="+", choices=["tests", *STAGED, *EXCLUSIVE], default=[])
    skipped, began, failed = parser.parse_args().skip, time.time(), []

    def note(text: str) -> None:
        print(f"\n== {text} ({time.time() - began:.0f} s)", flush=True)

    staged: dict[str, subprocess.Popen[str]] = {}

    def prepare(*names: str) -> None:
        for name in names:
            share, script, *arguments = STAGED[name]
            if name not in skipped:
                staged[name] = start(HERE / script, *arguments, staged=True, share=share)

    prepare("transformers")
    if "tests" not in skipped:
        note("tests")
        workers = max(1, min(14, (os.cpu_count() or 1) - 2))
        options = "-q", "--tb=short", "-n", workers, "--dist", "worksteal", "-m", "not hub"
        if start("-m", "pytest", *options, *_OFF_GPU).wait():
            failed.append("tests")
    prepare("int4", "bf16")
    for name, part in staged.items():
        note(f"{name}: preparing")
        for line in iter(part.stdout.readline, ""):
            if line.strip() == READY:
                break
            print(line, end="", flush=True)
    for name, part in staged.items():
        note(name)
        print(part.communicate("\n")[0], end="")
        if part.returncode:
            failed.append(name)
    for name, arguments in EXCLUSIVE.items():
        if name not in skipped:
            note(name)
            if start(*arguments, share=0.9).wait():
                failed.append(name)
    note(f"failed: {', '.join(failed)}" if failed else "all parts passed")
    return bool(failed)


if __name__ == "__main__":
    raise SystemExit(main())
