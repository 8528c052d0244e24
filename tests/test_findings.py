"""The generated sentences, on constructed results with arbitrary rankings."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sim2real_lib.evaluation.results import Provenance, ReferenceKID, Results, Studies
from sim2real_lib.methods import METHODS
from sim2real_lib.reporting.findings import Findings, describe_studies

EARLIER_RANKINGS = {  # under which all five earlier findings hold
    "l1": ["transformer", "unet", "pix2pix", "turbo", "identity"],
    "lpips": ["turbo", "pix2pix", "identity", "unet", "transformer"],
    "kid": ["turbo", "identity", "pix2pix", "unet", "transformer"],
}
any_ranking = st.permutations(list(METHODS))


def build_margins(methods, margin):
    return {method: dict.fromkeys(methods, margin) for method in methods}


def build_results(rankings, margin=0.5, seeds=(7,), block_count=5):
    """Each score is the method's index in `rankings[metric]`. Unused fields are left unset."""
    scores = {
        method: {metric: ranking.index(method) for metric, ranking in rankings.items()}
        | {"psnr": -rankings["l1"].index(method)}
        for method in rankings["l1"]
    }
    margins = dict.fromkeys(["l1", "psnr", "lpips", "kid"], build_margins(scores, margin))
    return Results.model_construct(
        paired=True,
        runs=dict.fromkeys(scores),
        scores={"val": scores, "test": scores},
        margins={"val": margins, "test": margins},
        blocks={"val": block_count, "test": block_count},
        real_kid={"test": ReferenceKID(kid=2.5, interval=(1.5, 3.5))},
        provenance=Provenance.model_construct(backbone="sd", seeds=seeds),
    )


def build_unanimous_results(ranking, **options):
    return build_results(dict.fromkeys(EARLIER_RANKINGS, ranking), **options)


def find_earlier_outcomes(results):
    return re.findall(r"\*\*(\w+)\*\*", Findings(results).format_earlier_table())


@given(any_ranking)
def test_claims_are_true_under_any_ranking(ranking):
    claims = Findings(build_unanimous_results(ranking)).to_dict()
    first, second = (METHODS[method].title for method in ranking[:2])
    assert claims["leaders"] == (
        f"On L1, PSNR, LPIPS and KID, {first} is significantly better than every other method."
    )
    relation = "better" if ranking.index("pix2pix") < ranking.index("unet") else "worse"
    assert f"On LPIPS, Pix2Pix is significantly {relation} than U-Net" in claims["pix2pix"]
    relation = "better" if ranking.index("unet") < ranking.index("identity") else "worse"
    pattern = f"(U-Net|every learned model)[^;]* significantly {relation}"
    assert re.search(pattern, claims["against_identity"])
    assert first in claims["real_kid"] and second in claims["real_kid"]


@given(any_ranking)
def test_a_baseline_is_never_listed_among_the_learned_models(ranking):
    claims = Findings(build_unanimous_results(ranking)).to_dict()
    assert METHODS["color"].title not in claims["against_identity"]
    assert METHODS["identity"].title not in claims["against_color"]


@given(any_ranking)
def test_a_difference_within_its_margin_is_never_significant(ranking):
    sentences = Findings(build_unanimous_results(ranking, margin=1)).describe_leaders()
    first, second = (METHODS[method].title for method in ranking[:2])
    assert (
        f"KID, {first} scores best, but does not differ significantly from {second}." in sentences
    )


@pytest.mark.parametrize(
    ("margin", "expected"), [(0.5, "held"), (9, "undecided"), (None, "undecided")]
)
def test_the_earlier_findings_hold_only_on_significant_differences(margin, expected):
    assert find_earlier_outcomes(build_results(EARLIER_RANKINGS, margin)) == [expected] * 5


def test_reversed_rankings_reverse_the_earlier_findings():
    rankings = {metric: ranking[::-1] for metric, ranking in EARLIER_RANKINGS.items()}
    assert find_earlier_outcomes(build_results(rankings)) == ["reversed"] * 5


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"block_count": 3}, "too few to tell any two"),
        ({}, "over frames only"),
        ({"seeds": (1, 2)}, "Two seeds are too few"),
        ({"seeds": (1, 2, 3)}, "over 3 seeds and 5 blocks"),
    ],
)
def test_the_uncertainty_sentence_names_the_seed_and_block_counts(options, expected):
    assert expected in Findings(build_results(EARLIER_RANKINGS, **options)).describe_uncertainty()


@given(any_ranking, st.booleans())
def test_the_study_sentences_follow_their_scores(ranking, is_blurred):
    rows = [
        {"misalignment": amount, "sharpness": 1 - amount / 2, "lpips": amount, "l1": 0, "psnr": 0}
        for amount in (0, 1)
    ]
    studies = Studies(
        inputs="",
        downstream={
            method: {"miou": 10 * index, "by_seed": []} for index, method in enumerate(ranking)
        },
        margins={"downstream": build_margins(ranking, 1)},
        misalignment=rows if is_blurred else rows[::-1],
        left_out={"layout": "it has no labels"},
    )
    sentences = describe_studies(build_unanimous_results(ranking), studies)
    best_title = METHODS[ranking[-1]].title
    assert f"{best_title} is significantly better than every other" in sentences["downstream"]
    assert f"with the best L1, ranks {len(ranking)} of" in sentences["downstream"]
    assert ("that fits" in sentences["misalignment"]) == is_blurred
    assert sentences["layout"] == "Skipped: it has no labels."
