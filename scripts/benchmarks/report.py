"""A benchmark's results as Markdown tables and as a plot."""

from pathlib import Path
from typing import Any

Results = dict[str, Any]
_BATCH_1 = "batch 1, tok/s"
_BARS = {
    "transformers": ("transformers", _BATCH_1, "#b8b8b8"),
    "vLLM": ("vLLM", _BATCH_1, "#7f7f7f"),
    "Draftline, split": ("split", _BATCH_1, "#9ecae1"),
    "Draftline, colocated": ("colocated", _BATCH_1, "#3182bd"),
    "Draftline, split, bundled head": ("split", "pictures, automatic, tok/s", "#fdbe85"),
    "Draftline, colocated, bundled head": ("colocated", "pictures, automatic, tok/s", "#e6550d"),
}


def tables(results: Results) -> str:
    parts = [results["machine"]]
    for model, engines in results["models"].items():
        parts.append(f"### {model}\n\n{_model_table(engines, results, model)}")
    if ops := results.get("ops"):
        parts.append("### Ops\n\n" + markdown(list(ops[0]), [list(row.values()) for row in ops]))
    return "\n\n".join(parts) + "\n"


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = []
    for model, engines in results["models"].items():
        found = [(label, engines.get(engine, {}).get(case), colour) for label, (engine, case, colour) in _BARS.items()]
        if bars := [bar for bar in found if bar[1]]:
            panels.append((model, bars))
    if not panels:  # The chosen cases give no speed at batch 1.
        return
    heights = [len(bars) for _, bars in panels]
    figure = Figure(figsize=(8, 1 + 0.42 * sum(heights)), layout="constrained")
    axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axis, (model, bars) in zip(axes, panels, strict=True):
        labels, speeds, colours = zip(*reversed(bars), strict=True)
        axis.bar_label(axis.barh(labels, speeds, color=colours), fmt="{:,.0f}", padding=3)
        axis.set_title(f"{model}: tokens per second at batch 1", loc="left")
        axis.set_xticks([])
        axis.margins(x=0.1)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _model_table(engines: dict[str, dict[str, float]], results: Results, model: str) -> str:
    rivals = [name for name in ("vLLM", "transformers") if name in engines]
    rows = []
    for case in dict.fromkeys(case for figures in engines.values() for case in figures):
        ours = engines.get("colocated", {}).get(case)
        ratios = [lead(case, ours, engines[rival].get(case)) for rival in rivals]
        rows.append([case, *(figures.get(case) for figures in engines.values()), *ratios])
    limit = results["bandwidth"] / results["bytes per token"][model]
    shares = [f"{figures[_BATCH_1] / limit:.0%}" if _BATCH_1 in figures else None for figures in engines.values()]
    rows.insert(1, ["batch 1, share of memory bandwidth", *shares, *[None] * len(rivals)])
    return markdown(["Case", *engines, *(f"colocated over {rival}" for rival in rivals)], rows)


def lead(case: str, ours: float | None, theirs: float | None) -> str | None:
    ratio = speed_ratio(case, ours, theirs)
    return None if ratio is None else f"{ratio:.2f}x"


def speed_ratio(case: str, ours: float | None, theirs: float | None) -> float | None:
    """Above 1 is faster, for times as for speeds. Other figures have none."""
    if not (ours and theirs):
        return None
    if case.endswith(("tok/s", "tokens per round")):
        return ours / theirs
    return theirs / ours if case.endswith((", ms", ", s")) else None


def markdown(header: list[str], rows: list[list[Any]]) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        return "" if value is None else str(value)

    lines = [header, ["---"] * len(header), *([cell(value) for value in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
