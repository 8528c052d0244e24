"""Rank methods on one metric. A difference is significant if its confidence interval excludes 0."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from sim2real_lib.methods import METHODS
from sim2real_lib.reporting.tables import DECIMALS, HIGHER_IS_BETTER, format_score


def join_words(words: list[str]) -> str:
    """Return "a", "a and b" or "a, b and c"."""
    return " and ".join([", ".join(words[:-1]), words[-1]]) if len(words) > 1 else words[0]


@dataclass
class Ranking:
    """The `describe_*` methods return clauses, which `format_sentences` turns into sentences."""

    metric: str  # such as "kid"
    metric_title: str  # such as "KID"
    scores: Mapping[str, float]
    margins: Mapping[str, Mapping[str, float | None]]  # margin of error of each pairwise difference
    method_titles: Mapping[str, str]

    def get_sort_key(self, method: str) -> float:
        """Lower is better. Rounded as printed, so that no claim depends on an unprinted digit."""
        sign = -1 if self.metric in HIGHER_IS_BETTER else 1
        return sign * round(self.scores[method], DECIMALS[self.metric])

    def is_significantly_better(self, method: str, other_method: str) -> bool:
        margin = self.margins.get(method, {}).get(other_method)
        if margin is None or abs(self.scores[method] - self.scores[other_method]) <= margin:
            return False
        return self.get_sort_key(method) < self.get_sort_key(other_method)

    @property
    def best_method(self) -> str:
        return min(self.scores, key=self.get_sort_key)

    def join_titles(self, methods: list[str]) -> str:
        return join_words([self.method_titles[method] for method in methods])

    def describe_difference(self, method: str, other_method: str) -> str:
        relation = "does not differ significantly from"
        if self.is_significantly_better(method, other_method):
            relation = "is significantly better than"
        elif self.is_significantly_better(other_method, method):
            relation = "is significantly worse than"
        titles = self.method_titles
        scores = (format_score(self.scores[name], self.metric) for name in (method, other_method))
        return f"{titles[method]} {relation} {titles[other_method]} ({' against '.join(scores)})"

    def describe_best_method(self) -> str:
        best, title = self.best_method, self.method_titles[self.best_method]
        others = [method for method in self.scores if method != best]
        tied = [method for method in others if not self.is_significantly_better(best, method)]
        if not tied:
            return f"{title} is significantly better than every other method"
        tied_titles = "any other method" if tied == others else self.join_titles(tied)
        return f"{title} scores best, but does not differ significantly from {tied_titles}"

    def describe_against_baseline(self, baseline: str) -> str:
        """Name the learned methods that are significantly better or worse than `baseline`."""
        learned = [method for method in self.scores if METHODS[method].is_learned]
        better = [method for method in learned if self.is_significantly_better(method, baseline)]
        worse = [method for method in learned if self.is_significantly_better(baseline, method)]

        def format_clause(methods: list[str], comparative: str) -> str:
            subject = "every learned model is" if methods else "no learned model is"
            if methods and methods != learned:
                subject = f"{self.join_titles(methods)} {'are' if len(methods) > 1 else 'is'}"
            return f"{subject} significantly {comparative}"

        title = self.method_titles[baseline]
        if worse == learned:
            return f"{format_clause(worse, 'worse')} than {title}"
        clause = f"{format_clause(better, 'better')} than {title}"
        return f"{clause}; {format_clause(worse, 'worse')}" if worse else clause


def format_sentences(rankings: Iterable[Ranking], describe: Callable[[Ranking], str]) -> str:
    """Return "On <metric>, <clause>." for each ranking. Equal clauses share one sentence."""
    metrics_by_clause: dict[str, list[str]] = {}
    for ranking in rankings:
        metrics_by_clause.setdefault(describe(ranking), []).append(ranking.metric_title)
    return " ".join(
        f"On {join_words(metrics)}, {clause}." for clause, metrics in metrics_by_clause.items()
    )
