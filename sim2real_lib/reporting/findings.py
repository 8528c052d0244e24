"""The results as sentences. Each claim is a predicate with a wording for every outcome."""

import math

from sim2real_lib.data.classes import CLASSES
from sim2real_lib.data.splits import MIN_BLOCK_COUNT
from sim2real_lib.evaluation.results import Results, Studies
from sim2real_lib.reporting import tables
from sim2real_lib.reporting.ranking import Ranking, format_sentences, join_words
from sim2real_lib.reporting.tables import format_score

L1_METHODS = ("unet", "transformer")
PAIRED_METHODS = (*L1_METHODS, "pix2pix")
# The findings of an earlier run of the experiment, as comparisons (better, worse, metric).
EARLIER_FINDINGS = {
    "On L1 and PSNR the transformer is best, then U-Net, then Pix2Pix.": [
        (*pair, metric)
        for pair in [("transformer", "unet"), ("unet", "pix2pix")]
        for metric in ("l1", "psnr")
    ],
    "Both L1 models have a poor LPIPS, worse than Identity’s.": [
        ("identity", method, "lpips") for method in L1_METHODS
    ],
    "Pix2Pix is better than Identity on LPIPS, and worse on KID.": [
        ("pix2pix", "identity", "lpips"),
        ("identity", "pix2pix", "kid"),
    ],
    "Turbo is best on LPIPS and KID, at some cost in L1 and PSNR.": [
        *(
            ("turbo", method, metric)
            for metric in ("lpips", "kid")
            for method in ("identity", *PAIRED_METHODS)
        ),
        *(("unet", "turbo", metric) for metric in ("l1", "psnr")),
    ],
    "Identity has the second-lowest KID.": [
        ("turbo", "identity", "kid"),
        *(("identity", method, "kid") for method in PAIRED_METHODS),
    ],
}


def build_rankings(results: Results, split: str) -> dict[str, Ranking]:
    """Return the ranking of the methods on each metric that was scored."""
    return {
        metric: Ranking(
            metric,
            title,
            tables.get_metric_scores(results, split, metric),
            results.margins[split][metric],
            tables.get_method_titles(results),
        )
        for metric, title in tables.get_metric_titles(results.scores[split]).items()
    }


class Findings:
    """Sentences about the test split."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.val, self.test = build_rankings(results, "val"), build_rankings(results, "test")

    def describe_leaders(self) -> str:
        return format_sentences(self.test.values(), Ranking.describe_best_method)

    def describe_metric_agreement(self) -> str:
        if len(self.test) == 1:
            return "Without pairs, KID is our only metric."
        if len({ranking.best_method for ranking in self.test.values()}) == 1:
            return "In this run one method scores best on all four metrics, which need not be so."
        return "No method scores best on all four metrics."

    def describe_split_agreement(self) -> str:
        differing_metrics = [
            ranking.metric_title
            for metric, ranking in self.test.items()
            if ranking.best_method != self.val[metric].best_method
        ]
        if not differing_metrics:
            return "Val and test rank the same method first on every metric."
        return f"On {join_words(differing_metrics)}, val ranks another method first."

    def describe_uncertainty(self) -> str:
        seed_count, block_count = len(self.results.provenance.seeds), self.results.blocks["test"]
        if block_count < MIN_BLOCK_COUNT:
            return (
                f"With {block_count} blocks of frames in test, there are too few to tell any two "
                "methods apart."
            )
        if seed_count == 1:
            return (
                f"The confidence intervals are over frames only, in {block_count} blocks. One seed "
                "is too few to tell whether a difference would persist after training again."
            )
        caveat = " Two seeds are too few to detect any but a large difference." * (seed_count == 2)
        return (
            f"The confidence intervals are over {seed_count} seeds and {block_count} blocks of "
            f"frames.{caveat}"
        )

    def describe_real_kid(self) -> str:
        ranking, real = self.test["kid"], self.results.real_kid["test"]
        clause = f"The real training frames score {format_score(real.kid, 'kid')} against test"
        lower_bound = real.interval[0] if real.interval else -math.inf
        if below := [method for method, score in ranking.scores.items() if score < lower_bound]:
            return f"{clause}. Below their interval we find {ranking.join_titles(below)}."
        return f"{clause}, and no method falls below their interval."

    def select_rankings(self, *metrics: str) -> list[Ranking]:
        return [self.test[metric] for metric in metrics if metric in self.test]

    def compare_methods(self, method: str, other_method: str, *metrics: str) -> str:
        """Return sentences on the difference in each metric, or "" if either method has no run."""
        if not {method, other_method} <= set(self.results.runs):
            return ""
        return format_sentences(
            self.select_rankings(*metrics),
            lambda ranking: ranking.describe_difference(method, other_method),
        )

    def compare_with_baseline(self, baseline: str, *metrics: str) -> str:
        return format_sentences(
            self.select_rankings(*metrics),
            lambda ranking: ranking.describe_against_baseline(baseline),
        )

    def check_earlier_finding(self, comparisons: list[tuple[str, str, str]]) -> tuple[str, str]:
        """Return (outcome, evidence). One significant difference of opposite sign reverses it."""
        if not self.results.paired:
            return "undecided", "It needs pairs."
        confirmed, contradicted, undecided = [], [], []
        for better, worse, metric in comparisons:
            if self.test[metric].is_significantly_better(better, worse):
                confirmed.append((better, worse, metric))
            elif self.test[metric].is_significantly_better(worse, better):
                contradicted.append((better, worse, metric))
            else:
                undecided.append((better, worse, metric))
        outcome = "reversed" if contradicted else "undecided" if undecided else "held"
        example = self.compare_methods(*(contradicted or undecided or confirmed)[0])
        return outcome, f"{len(confirmed)} of {len(comparisons)} comparisons hold. {example}"

    def format_earlier_table(self) -> str:
        rows = []
        for finding, comparisons in EARLIER_FINDINGS.items():
            outcome, evidence = self.check_earlier_finding(comparisons)
            rows.append([finding, f"**{outcome}**", evidence])
        header = ["Earlier finding", "Here", "Evidence"]
        return tables.format_table(header, rows, text_column_count=3, widths=[8, 3, 9])

    def to_dict(self) -> dict[str, str]:
        """Return the sentences by their name under `finding` in the article's variables."""
        compare = self.compare_methods
        return {
            "leaders": self.describe_leaders(),
            "metric_agreement": self.describe_metric_agreement(),
            "split_agreement": self.describe_split_agreement(),
            "uncertainty": self.describe_uncertainty(),
            "real_kid": self.describe_real_kid(),
            "unet": compare("unet", "identity", "l1", "lpips"),
            "pix2pix": compare("pix2pix", "unet", "lpips", "l1"),
            "transformer": compare("transformer", "unet", "l1", "lpips"),
            "turbo": f"{compare('turbo', 'identity', 'kid')} {compare('turbo', 'unet', 'l1')}",
            "realtime": compare("realtime", "color", "lpips", "kid"),
            "against_identity": self.compare_with_baseline("identity", "kid"),
            "against_color": self.compare_with_baseline("color", "lpips", "kid"),
        }


def describe_unlabelled_frames(studies: Studies, *sources: str) -> str:
    """Return a sentence, after a space, on what a study excludes from `sources`, or ""."""
    clauses = []
    for source in sources:
        if counts := (studies.label_counts or {}).get(source):
            if counts.unlabelled:
                total = counts.labelled + counts.unlabelled
                clauses.append(
                    f"{counts.unlabelled:,} of {total:,} {source} frames without a label"
                )
            if counts.unmatched_labels:
                clauses.append(f"{counts.unmatched_labels:,} {source} label(s) without a frame")
    return f" We exclude {join_words(clauses)}." if clauses else ""


def describe_classes(studies: Studies | None) -> str:
    """Return Markdown. The names are user-supplied text, so this is no Quarto variable."""
    names = (studies and studies.classes) or CLASSES
    return f"The classes are {join_words([tables.escape_markdown(name) for name in names])}."


def describe_studies(results: Results, studies: Studies) -> dict[str, str]:
    """Return sentences on each study, or the reason why it was skipped, by key in studies.json.

    "downstream_summary" is the first part of "downstream", for the article's conclusion.
    """
    titles = tables.get_method_titles(results)
    sentences = {study: f"Skipped: {reason}." for study, reason in studies.left_out.items()}

    def build_ranking(study: str, title: str) -> Ranking:
        scores = tables.get_study_scores(studies, study)
        return Ranking(study, title, scores, studies.margins[study], titles)

    if studies.downstream:
        ranking = build_ranking("downstream", "downstream mIoU")
        summary = format_sentences([ranking], Ranking.describe_best_method)
        if results.paired:
            best_l1 = build_rankings(results, "test")["l1"].best_method
            rank = sorted(ranking.scores, key=ranking.get_sort_key).index(best_l1) + 1
            summary += f" {titles[best_l1]}, with the best L1, ranks {rank} of {len(titles)} here."
        sentences["downstream_summary"] = summary
        sentences["downstream"] = (
            f"{summary} {ranking.describe_difference('color', 'identity')}. "
            f"Beyond the baselines, {ranking.describe_against_baseline('identity')}."
            + describe_unlabelled_frames(studies, "train", "real")
        )
    if studies.layout:
        sentences["layout"] = format_sentences(
            [build_ranking("layout", "label consistency")],
            lambda ranking: ranking.describe_against_baseline("identity"),
        ) + describe_unlabelled_frames(studies, "train", "test")
    if studies.flicker:
        method, ratio = max(studies.flicker.items(), key=lambda item: item[1])
        sentence = f"{titles[method]} flickers the most, at {format_score(ratio, 'flicker')}."
        if studies.real_flicker is not None:
            sentence += f" The real video has {format_score(studies.real_flicker, 'flicker')}."
        sentences["flicker"] = sentence
    if studies.misalignment:
        aligned, *_, misaligned = studies.misalignment
        is_less_sharp = round(misaligned.sharpness, 2) < round(aligned.sharpness, 2)  # as printed
        is_blurred = is_less_sharp and round(misaligned.lpips, 3) > round(aligned.lpips, 3)
        sentences["misalignment"] = (
            f"From aligned pairs to a misalignment of {misaligned.misalignment:g}, the U-Net goes "
            f"from {aligned.sharpness:.0%} to {misaligned.sharpness:.0%} of real sharpness, and "
            f"from an LPIPS of {aligned.lpips:.3f} to {misaligned.lpips:.3f}. With one run of "
            f"each, that {'fits' if is_blurred else 'does not fit'} the explanation."
        )
    if studies.pretraining:
        scores: tables.ScoresByName = studies.pretraining
        sentences["pretraining"] = (
            f"Stage 4 reaches a KID of {format_score(scores['pretrained']['kid'], 'kid')} from "
            f"pretrained weights, and {format_score(scores['random']['kid'], 'kid')} from random "
            "ones. That is a single run of each."
        )
    return sentences
