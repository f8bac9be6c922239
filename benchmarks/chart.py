"""Draws docs/ratios.svg from the tables of docs/performance.md, where each figure stands once."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parents[1] / "docs"
MODELS = "360M", "1.7B"


def main() -> None:
    rows = re.findall(
        r"^\| int4 ((?:decode|prefill).*?) \|(?:.*?\|){3} ([\d.]+) \|",
        (DOCS / "performance.md").read_text(),
        re.M,
    )
    names, ratios = (np.reshape(column, (len(MODELS), -1)) for column in zip(*rows, strict=True))
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "jaxgen"}
    figure, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
    places = np.arange(names.shape[1])
    for index, (model, values) in enumerate(zip(MODELS, ratios.astype(float), strict=True)):
        bars = axes.barh(places + 0.4 * index - 0.2, values, 0.38, label=f"SmolLM2-{model}")
        axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(places, names[0])
    axes.invert_yaxis()
    axes.set_xlabel("int4 speed over the faster of llama.cpp and ONNX Runtime GenAI")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(DOCS / "ratios.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
