"""The figures that plot numbers. Marks are labelled directly, so color is never the only cue."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from sim2real_lib.checkpoints import HistoryEntry
from sim2real_lib.evaluation.results import MisalignmentRow, Results, Studies
from sim2real_lib.methods import METHODS
from sim2real_lib.reporting.figures import FIGURE_WIDTH, use_style
from sim2real_lib.reporting.tables import METRIC_TITLES, get_method_titles, get_metric_scores


def plot_article_charts(results: Results, studies: Studies | None) -> dict[str, Figure]:
    """Return the charts that the article embeds as figures/<name>.svg."""
    charts = {"curves": plot_validation_curves(results)}
    if results.paired:
        charts["tradeoff"] = plot_l1_against_kid(results)
    if studies and studies.downstream:
        charts["downstream"] = plot_downstream_scores(results, studies)
    if studies and studies.misalignment:
        charts["misalignment"] = plot_misalignment(studies.misalignment)
    return charts


@use_style()
def plot_loss_curves(history: Sequence[HistoryEntry]) -> Figure:
    """One panel for each optimizer, with each loss term's mean since the previous checkpoint."""
    steps = [entry.step for entry in history]
    curves: dict[str, dict[str, list[float]]] = {}
    for key in history[0].losses:
        optimizer_name, _, term = key.partition(".")
        curves.setdefault(optimizer_name, {})[term] = [entry.losses[key] for entry in history]
    figure = Figure((4.2 * len(curves), 2.6))
    axes = figure.subplots(1, len(curves), squeeze=False)[0]
    for ax, (optimizer_name, terms) in zip(axes, curves.items(), strict=True):
        for term, values in terms.items():
            ax.plot(steps, values, marker=".", label=term)
        ax.set(title=f"Training loss of the {optimizer_name}")
        annotate_curves(ax)
    return figure


@use_style()
def plot_validation_curves(results: Results) -> Figure:
    """For each trained method, the metric that selects its checkpoint, beside identity's score."""
    metrics = {method: run.select_by for method, run in results.runs.items() if run.select_by}
    rows = math.ceil(len(metrics) / 2)
    figure = Figure((FIGURE_WIDTH, 2.3 * rows))
    for index, (method, metric) in enumerate(metrics.items(), start=1):
        ax = figure.add_subplot(rows, min(2, len(metrics)), index)
        run, color = results.runs[method], METHODS[method].color
        scores = {entry.step: entry.val[metric] for entry in run.history}
        ax.plot(list(scores), list(scores.values()), color=color, marker=".", label="val")
        ax.plot(run.selected_step, scores[run.selected_step], "o", ms=11, mfc="none", c=color)
        baseline = get_metric_scores(results, "val", metric)["identity"]
        ax.plot([0, run.steps], [baseline] * 2, "--", c=METHODS["identity"].color, label="identity")
        ax.set(title=get_method_titles(results)[method], ylabel=METRIC_TITLES[metric])
        annotate_curves(ax)
    return figure


@use_style()
def plot_l1_against_kid(results: Results) -> Figure:
    """One point for each method on test, with a leader line to its title."""
    l1, kid = (get_metric_scores(results, "test", metric) for metric in ("l1", "kid"))
    figure = Figure((FIGURE_WIDTH, 3.8))
    ax = figure.subplots()
    for method in l1:
        ax.plot(l1[method], kid[method], "o", ms=10, c=METHODS[method].color, zorder=3)
    ax.set(xlabel="Pixel error, L1 (lower is better)", ylabel="KID (lower is better)")
    ax.margins(0.12)
    label_y = resolve_label_overlaps(ax, kid)
    leader_line = {"arrowstyle": "-", "color": "gray", "ls": ":", "lw": 0.7, "relpos": (0, 0.5)}
    for method, title in get_method_titles(results).items():
        ax.annotate(
            title,
            xy=(l1[method], kid[method]),
            xytext=(1, label_y[method]),
            textcoords=ax.get_yaxis_transform(),
            va="center",
            arrowprops=leader_line,
        )
    return figure


@use_style()
def plot_downstream_scores(results: Results, studies: Studies) -> Figure:
    """Each method's mean mIoU as a dot, and the mIoU of each segmenter seed as a tick."""
    titles, scores = get_method_titles(results), studies.downstream
    assert scores is not None
    figure = Figure((FIGURE_WIDTH, 0.8 + 0.36 * len(titles)))
    ax = figure.subplots()
    ax.axvline(scores["identity"].miou, ls="--", lw=1, c=METHODS["identity"].color)
    for row, method in enumerate(titles):
        seed_scores = scores[method].by_seed
        ax.plot(scores[method].miou, row, "o", ms=10, c=METHODS[method].color)
        ax.plot(seed_scores, [row] * len(seed_scores), "|", ms=14, c="black")
    ax.set_yticks(range(len(titles)), [*titles.values()])
    ax.set(xlabel="mIoU on real frames (higher is better)", ylim=(len(titles) - 0.5, -0.5))
    return figure


@use_style()
def plot_misalignment(rows: Sequence[MisalignmentRow]) -> Figure:
    """The U-Net's sharpness and LPIPS against the misalignment of its training pairs."""
    figure = Figure((FIGURE_WIDTH, 2.6))
    panels = {
        "Sharpness, relative to real": [row.sharpness for row in rows],
        "LPIPS against aligned frames": [row.lpips for row in rows],
    }
    for ax, (title, scores) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        ax.plot([row.misalignment for row in rows], scores, "o-", c=METHODS["unet"].color)
        ax.set(title=title, xlabel="Misalignment in training")
    figure.axes[0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


def annotate_curves(ax: Axes) -> None:
    """Label the x axis in steps, and write each curve's label at its right end."""
    ax.set_xlabel("step")
    ax.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    ax.margins(y=0.12)
    lines = (line for line in ax.get_lines() if not str(line.get_label()).startswith("_"))
    final_values = {line: np.asarray(line.get_ydata())[-1] for line in lines}
    transform = ax.get_yaxis_transform()
    for line, y in resolve_label_overlaps(ax, final_values, min_gap=0.11).items():
        ax.text(1, y, str(line.get_label()), transform=transform, va="center", c=line.get_color())


def resolve_label_overlaps[Key](
    ax: Axes, positions: Mapping[Key, float], min_gap: float = 0.07
) -> dict[Key, float]:
    """Shift y positions upward until they are `min_gap` apart, as a fraction of the axis range."""
    bottom, top = ax.get_ylim()
    shifted, min_y = {}, bottom
    for key in sorted(positions, key=positions.__getitem__):
        shifted[key] = max(positions[key], min_y)
        min_y = shifted[key] + min_gap * (top - bottom)
    return shifted
