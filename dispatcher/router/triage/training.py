"""Fitting the model: logistic regression on TF-IDF, scaled by how one-sided each n-gram is."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold

from lowtide.base.errors import UsageError
from lowtide.base.text import digest
from lowtide.dispatcher.router.message import Example
from lowtide.dispatcher.router.triage.evaluation import Evaluation, Figures
from lowtide.dispatcher.router.triage.model import BLOCK_LENGTHS, TrainedModel, features
from lowtide.dispatcher.router.triage.score import DEFAULT_THRESHOLD

_FOLDS = 5
_INVERSE_REGULARIZATION = 30
# Among fewer rows, an n-gram seen once still tells something, and a tuned threshold is luck.
_MANY_ROWS = 200


def train(examples: Sequence[Example]) -> tuple[TrainedModel, Figures]:
    """The model, and how it did in cross-validation at the threshold that this chose for it."""
    examples = list(dict.fromkeys(examples))  # a copy in another fold would flatter the figures
    labels = np.array([example.label for example in examples], dtype=bool)
    wanted, unwanted = int(labels.sum()), int((~labels).sum())
    if min(wanted, unwanted) < 2:
        raise UsageError(
            f"Training needs at least two different messages of each label, and has {wanted} "
            f"true and {unwanted} false. Add more; a few hundred work well."
        )
    is_many = len(examples) >= _MANY_ROWS
    vectorizers, matrix = _vectorize(examples, least_rows=2 if is_many else 1)

    scores = np.zeros(len(examples))
    folds = StratifiedKFold(min(_FOLDS, wanted, unwanted), shuffle=True, random_state=0)
    for seen, unseen in folds.split(matrix, labels):
        weights, bias = _fit(matrix[seen], labels[seen])
        scores[unseen] = 1 / (1 + np.exp(-(matrix[unseen] @ weights + bias)))
    evaluation = Evaluation(examples, scores.tolist())
    threshold = _best_threshold(evaluation) if is_many else DEFAULT_THRESHOLD

    weights, bias = _fit(matrix, labels)
    remaining = iter(weights.round(5).tolist())
    terms = {
        block: {
            gram: (round(float(rarity), 4), next(remaining))
            for gram, rarity in zip(fitted.get_feature_names_out(), fitted.idf_, strict=True)
        }
        for block, fitted in vectorizers.items()
    }
    trained_on = sorted(digest(example.text) for example in examples)
    return TrainedModel(threshold, bias, terms, trained_on), evaluation.at(threshold)


def _vectorize(examples: Sequence[Example], least_rows: int) -> tuple[dict[str, Any], Any]:
    rows = [features(example.text) for example in examples]
    vectorizers = {b: TfidfVectorizer(analyzer=list, min_df=least_rows) for b in BLOCK_LENGTHS}
    try:
        blocks = [
            vectorizers[block].fit_transform(row[block] for row in rows) * length
            for block, length in BLOCK_LENGTHS.items()
        ]
    except ValueError:
        raise UsageError("The messages have no words in common. Check the `text` column.") from None
    return vectorizers, sparse.hstack(blocks).tocsr()


def _fit(matrix: Any, labels: Any) -> tuple[Any, float]:
    wanted, unwanted = (matrix[rows].getnnz(axis=0) + 1 for rows in (labels, ~labels))
    scale = np.sqrt(np.abs(np.log((wanted / wanted.sum()) / (unwanted / unwanted.sum()))))
    fitted = LogisticRegression(
        C=_INVERSE_REGULARIZATION,
        class_weight="balanced",
        solver="liblinear",
        dual=True,
        max_iter=10_000,
        random_state=0,
    ).fit(matrix @ sparse.diags(scale), labels)
    return fitted.coef_[0] * scale, float(fitted.intercept_[0])


def _best_threshold(evaluation: Evaluation) -> float:
    """By the F1 around it, since a lone spike would not come again."""

    def merit(percent: int) -> tuple[float, int]:
        nearby = (evaluation.at((percent + step) / 100).f1 for step in range(-5, 6))
        return fmean(nearby), -abs(percent - 50)

    return max(range(20, 81, 5), key=merit) / 100
