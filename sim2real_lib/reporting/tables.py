"""Results as Markdown tables, for the notebooks and the article."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sim2real_lib.evaluation.results import Results, Studies
from sim2real_lib.methods import METHODS
from sim2real_lib.settings import MINIATURE

METRIC_TITLES = {"l1": "L1", "psnr": "PSNR", "lpips": "LPIPS", "kid": "KID"}
# By key in studies.json, where label consistency is stored as "layout".
STUDY_TITLES = {"downstream": "Downstream ↑", "layout": "Label consistency ↑", "flicker": "Flicker"}
DECIMALS = {"l1": 4, "psnr": 2, "lpips": 3, "kid": 4, "downstream": 1, "layout": 1, "flicker": 2}
HIGHER_IS_BETTER = {"psnr", "downstream", "layout"}
MAX_LISTED_SCENES = 6

type ScoresByName = Mapping[str, Mapping[str, Any]]  # name -> metric -> score


def escape_markdown(value: object) -> str:
    """Replace punctuation in user-supplied text with character references, which are literal."""
    return re.sub(r"[^\w ,]|_", lambda match: f"&#{ord(match[0])};", str(value))


def get_method_title(method: str, backbone: str) -> str:
    is_miniature = method == "turbo" and backbone == MINIATURE
    return METHODS[method].title + (" (miniature)" if is_miniature else "")


def get_method_titles(results: Results) -> dict[str, str]:
    backbone = results.provenance.backbone
    return {method: get_method_title(method, backbone) for method in results.runs}


def get_metric_titles(scores: ScoresByName) -> dict[str, str]:
    """Return the titles of the metrics in `scores`. Unpaired data has only KID."""
    first_scores = next(iter(scores.values()))
    return {metric: title for metric, title in METRIC_TITLES.items() if metric in first_scores}


def get_metric_scores(results: Results, split: str, metric: str) -> dict[str, float]:
    """Return each method's score on one metric."""
    all_scores: ScoresByName = results.scores[split]
    return {method: scores[metric] for method, scores in all_scores.items()}


def get_study_scores(studies: Studies, study: str) -> dict[str, float]:
    """Return each method's score in one of the STUDY_TITLES studies; empty if it did not run."""
    if study == "downstream":
        return {method: scores.miou for method, scores in (studies.downstream or {}).items()}
    return getattr(studies, study) or {}


def format_score(value: float, metric: str) -> str:
    return f"{value:.{DECIMALS[metric]}f}".replace("-", "−")


def format_with_margin(value: float, interval: Sequence[float] | None, metric: str) -> str:
    """Return `value` ± half the width of its confidence interval, if it has one."""
    margin = f" ±&nbsp;{format_score((interval[1] - interval[0]) / 2, metric)}" if interval else ""
    return format_score(value, metric) + margin


def format_table(
    header: list[str],
    rows: Iterable[Iterable[object]],
    text_column_count: int = 1,
    widths: Sequence[int] = (),
) -> str:
    """Return a pipe table. Text columns come first and align left; `widths` are relative."""
    widths = widths or [6] * text_column_count + [5] * (len(header) - text_column_count)
    delimiters = [
        f":{'-' * width}" if index < text_column_count else f"{'-' * width}:"
        for index, width in enumerate(widths)
    ]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, delimiters, *rows])


def format_scores_table(results: Results, split: str) -> str:
    """One row for each method, and a last row with the KID of the real training frames."""
    metrics, real_kid = get_metric_titles(results.scores[split]), results.real_kid[split]

    def format_cell(method: str, metric: str) -> str:
        score = get_metric_scores(results, split, metric)[method]
        footnote = "†" if metric == "lpips" and METHODS[method].trains_on_vgg else ""
        interval = results.intervals[split][method][metric]
        return format_with_margin(score, interval, metric) + footnote

    headings = [
        f"{title} {'↑' if metric in HIGHER_IS_BETTER else '↓'}" for metric, title in metrics.items()
    ]
    rows = [
        [title, *(format_cell(method, metric) for metric in metrics)]
        for method, title in get_method_titles(results).items()
    ]
    reference = format_with_margin(real_kid.kid, real_kid.interval, "kid")
    rows.append(["*Real, other scenes*", *["–"] * (len(metrics) - 1), reference])
    return format_table(["Method", *headings], rows)


def format_cost_table(results: Results) -> str:
    kid_scores, rows = get_metric_scores(results, "test", "kid"), []
    for method, title in get_method_titles(results).items():
        cost = results.cost[method]
        rows.append(
            [
                title,
                format_score(kid_scores[method], "kid"),
                f"{cost.parameters:,}",
                f"{cost.gflop:,.1f}",
                f"{cost.training_seconds:,.0f} s",
                f"{cost.fps:,.{0 if cost.fps >= 10 else 1}f}",
            ]
        )
    return format_table(["Method", "KID ↓", "Parameters", "GFLOP", "Training", "Frames/s"], rows)


def format_studies_table(results: Results, studies: Studies, *names: str) -> str:
    """One column for each study in `names` that ran."""
    columns = {name: scores for name in names if (scores := get_study_scores(studies, name))}

    def format_cell(method: str, study: str) -> str:
        interval = studies.intervals.get(study, {}).get(method)
        return format_with_margin(columns[study][method], interval, study)

    rows = [
        [title, *(format_cell(method, study) for study in columns)]
        for method, title in get_method_titles(results).items()
    ]
    if "flicker" in columns and studies.real_flicker is not None:
        reference = format_score(studies.real_flicker, "flicker")
        rows.append(["*Real video*", *(reference if s == "flicker" else "–" for s in columns)])
    return format_table(["Method", *(STUDY_TITLES[study] for study in columns)], rows)


def format_trials_table(heading: str, trials: ScoresByName) -> str:
    """One row for each named set of scores, as a `Scorer` returns them."""
    metrics = get_metric_titles(trials)
    rows = (
        [name, *(format_score(scores[metric], metric) for metric in metrics)]
        for name, scores in trials.items()
    )
    return format_table([heading, *metrics.values()], rows)


def format_splits_table(manifest: Mapping[str, Any]) -> str:
    """Scenes and frame counts by split. `manifest` has the keys of `Manifest.to_dict()`."""

    def format_scenes(scenes: list[str]) -> str:
        listed = ", ".join(map(escape_markdown, scenes[:MAX_LISTED_SCENES]))
        unlisted_count = len(scenes) - MAX_LISTED_SCENES
        return f"{listed} and {unlisted_count} more" if unlisted_count > 0 else listed

    counts = {"Pairs": manifest["splits"]}
    if not manifest["paired"]:
        counts = {"Synthetic": manifest["splits"], "Real": manifest["real_frames"]}
    rows = (
        [split, format_scenes(scenes), *(column[split] for column in counts.values())]
        for split, scenes in manifest["scenes"].items()
    )
    return format_table(["Split", "Scenes", *counts], rows, text_column_count=2)


def describe_exclusions(manifest: Mapping[str, Any]) -> str:
    """The manifest's notes and the number of excluded frames, with no user-supplied text."""
    unmatched = manifest["left_out"]["unmatched"]
    unassigned_counts = manifest["left_out"]["scenes_in_no_split"]
    sentences = list(manifest["notes"])
    if unmatched or unassigned_counts:
        sentences.append(
            f"We exclude {len(unmatched)} frame(s) without a counterpart and "
            f"{sum(unassigned_counts.values())} from scenes in no split; "
            "`sim2real pairs` lists them."
        )
    return " ".join(sentences) or "No frame is excluded."
