"""What the article's text takes from the results: variables, conditions and included Markdown."""

from typing import Any

from sim2real_lib.data.layouts import SPLITS
from sim2real_lib.evaluation.results import Results, Studies
from sim2real_lib.methods import METHODS
from sim2real_lib.reporting import tables
from sim2real_lib.reporting.findings import Findings, describe_classes, describe_studies
from sim2real_lib.reporting.ranking import join_words
from sim2real_lib.reporting.tables import STUDY_TITLES, escape_markdown
from sim2real_lib.settings import MINIATURE

INCEPTION_DESCRIPTIONS = {
    "fid": "the 2015 Inception weights that published scores use",
    "torchvision": "torchvision’s Inception weights, so it is not comparable with published scores",
}
STUDY_NAMES = (*STUDY_TITLES, "misalignment", "pretraining")


def build_variables(results: Results, studies: Studies | None) -> dict[str, Any]:
    """Return Quarto's variables. None holds user-supplied text: Quarto expands shortcodes in it."""
    settings, runs = results.settings, results.runs
    unit = "pairs" if results.paired else "frames"
    return {
        "inception": INCEPTION_DESCRIPTIONS[results.provenance.inception],
        "size": "{} high and {} wide".format(*settings["size"]),
        "frames": {split: f"{results.splits[split]:,} {split} {unit}" for split in SPLITS},
        "exclusions": tables.describe_exclusions(results.model_dump()),
        "kid_subset": {split: str(size) for split, size in results.kid_subset.items()},
        "steps": {name: f"{runs[name].steps:,}" if name in runs else "" for name in METHODS},
        "setting": {
            name: f"{value:g}"
            for name, value in (settings["paired"] | settings["studies"]).items()
            if name.endswith(("width", "weight", "gain", "segmenter_steps"))
        },
        "opening": tables.get_method_titles(results)[select_opening_method(results)],
        "labelled_frames": str((studies and studies.labelled_frames) or 0),
        "finding": Findings(results).to_dict(),
        "study": dict.fromkeys([*STUDY_NAMES, "downstream_summary"], "")
        | (describe_studies(results, studies) if studies else {}),
    }


def select_opening_method(results: Results) -> str:
    """Return the trained method with the lowest KID on val, which the first figure shows."""
    kid_scores = tables.get_metric_scores(results, "val", "kid")
    trained_methods = (method for method, run in results.runs.items() if run.steps)
    return min(trained_methods, key=kid_scores.__getitem__)


def build_conditions(results: Results, studies: Studies | None) -> dict[str, bool]:
    """Return the flags that `when-meta="run.<name>"` tests in the article's sources."""
    provenance = results.provenance
    has_study = {name: getattr(studies, name, None) is not None for name in STUDY_NAMES}
    return has_study | {
        "streets": provenance.built_in_data,
        "miniature": provenance.backbone == MINIATURE,
        "attenuated_input": results.settings["paired"]["synthetic_gain"] < 1,
        "paired": results.paired,
        "smoke": provenance.profile == "smoke",
        "few_frames": min(results.splits[split] for split in results.scores) < 100,
        "one_seed": len(provenance.seeds) == 1,
        "realtime": "realtime" in results.runs,
        "studies": studies is not None,
        "study_table": any(has_study[name] for name in STUDY_TITLES),
    }


def build_includes(results: Results, studies: Studies | None) -> dict[str, str]:
    """Return the Markdown that the article includes as _<name>.md."""
    return {
        "provenance": describe_provenance(results),
        "splits": tables.format_splits_table(results.model_dump()),
        "test": tables.format_scores_table(results, "test"),
        "val": tables.format_scores_table(results, "val"),
        "cost": tables.format_cost_table(results),
        "earlier": Findings(results).format_earlier_table(),
        "classes": describe_classes(studies),
        "studies": tables.format_studies_table(results, studies, *STUDY_TITLES) if studies else "",
    }


def describe_provenance(results: Results) -> str:
    provenance = results.provenance
    origin = f"{provenance.commit} on {provenance.hardware}"
    run_origins = {f"{run.commit} on {run.hardware}" for run in results.runs.values()}
    other_origins = [escape_markdown(other) for other in sorted(run_origins - {origin})]
    is_miniature = provenance.backbone == MINIATURE
    backbone = "a miniature of SD-Turbo" if is_miniature else provenance.backbone
    seeds = f"seed{'s' * (len(provenance.seeds) > 1)} {join_words([*map(str, provenance.seeds)])}"
    return (
        f"Data: **{escape_markdown(provenance.data)}**. "
        f"Profile: **{escape_markdown(provenance.profile)}**, {seeds}. "
        f"Stage 4’s backbone: **{escape_markdown(backbone)}**. Commit {escape_markdown(origin)}."
        + (f" Reused runs were trained at {join_words(other_origins)}." if other_origins else "")
    )


def describe_checkpoint(results: Results, method: str) -> str:
    run = results.runs[method]
    checkpoint = "There is no training step, and so no checkpoint to select."
    if run.steps:
        metric = tables.METRIC_TITLES.get(run.select_by or "")
        criterion = f"selected by {metric} on val" if metric else "the last, with no selection"
        checkpoint = f"Checkpoint: step {run.selected_step:,} of {run.steps:,}, {criterion}."
    return f"Objective: {METHODS[method].objective}. {checkpoint}"
