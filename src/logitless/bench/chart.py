"""Speed and memory as a picture."""

from pathlib import Path

from logitless.bench.measure import Row
from logitless.files import writing


def draw_chart(cases: dict[str, list[Row]], path: Path) -> None:
    """A pair of bar charts for each titled case, ours first, in the format that the file's suffix names."""
    from matplotlib.figure import Figure

    figure = Figure((9, 3 * len(cases)), layout="constrained")
    for part, (title, rows) in zip(
        figure.subfigures(len(cases), squeeze=False)[:, 0], cases.items(), strict=True
    ):
        part.suptitle(title, fontsize="medium")
        timed = sorted((row for row in rows if row.ms is not None), key=lambda row: -(row.ms or 0))
        colours = ["#1f6feb" if row is rows[0] else "#9aa4af" for row in timed]
        panels = ("ms", "milliseconds", ",.1f"), ("mib", "MiB beyond the gradients", ",.0f")
        for axes, (field, label, form) in zip(part.subplots(1, 2, sharey=True), panels, strict=True):
            values = [getattr(row, field) for row in timed]
            bars = axes.barh([row.name for row in timed], [value or 0 for value in values], color=colours)
            axes.bar_label(
                bars, ["" if value is None else format(value, form) for value in values], padding=3
            )
            axes.set_xlabel(label)
            axes.margins(x=0.15)
            axes.spines[["top", "right"]].set_visible(False)
    with writing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:] or "png", dpi=110)
