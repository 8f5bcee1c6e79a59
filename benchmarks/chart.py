"""Draws the README's chart from the tables in docs/performance.md, so that each figure stands in one place."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {
    "bert-engine": "#0b6e4f",
    "tuned torch.compile": "#5b7fa6",
    "Hugging Face eager": "#a9b8c6",
}
Groups = dict[str, dict[str, float]]


def table_under(heading: str) -> list[list[str]]:
    """The first table after a heading, with its header."""
    after = (DOCS / "performance.md").read_text().split(f"## {heading}\n")[1]
    lines = after[after.index("\n|") :].strip().split("\n\n")[0].replace("`", "").splitlines()
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if "---" not in line]


def fine_tuning_times() -> Groups:
    """For a thousand examples."""
    rows = [row for row in table_under("Fine-tuning")[1:] if not row[0].startswith("predict")]
    return {
        label: {
            "bert-engine": 1e6 / float(ours.replace(",", "")),
            "Hugging Face eager": 1e6 / float(peer.replace(",", "")),
        }
        for label, peer, ours, *_ in rows
    }


def step_times() -> Groups:
    groups: Groups = {}
    for model, program, milliseconds, *_ in table_under("A training step")[1:]:
        groups.setdefault(model or list(groups)[-1], {})[program] = float(milliseconds)
    return groups


def draw(axes: Axes, title: str, groups: Groups) -> None:
    for place, times in enumerate(groups.values()):
        for rank, (name, time) in enumerate(times.items()):
            bars = axes.barh(place + 0.27 * (rank - (len(times) - 1) / 2), time, 0.26, color=COLOURS[name], label=name)
            axes.bar_label(bars, [f"{time:.3g}" if time < 100 else f"{time:,.0f}"], padding=3, fontsize=8)
    axes.set_yticks(range(len(groups)), ["\n".join(label.rsplit(", ", 1)) for label in groups])
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_xlabel("milliseconds (shorter is better)")
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw(left, "A pretraining step", step_times())
    draw(right, "Fine-tuning on 1,000 examples", fine_tuning_times())
    handles, labels = left.get_legend_handles_labels()
    figure.legend(handles[: len(COLOURS)], labels[: len(COLOURS)], loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
