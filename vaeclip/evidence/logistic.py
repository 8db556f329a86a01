"""Logistic regression at several strengths of its penalty, on a dense or a sparse matrix."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.sparse import issparse

Matrix = Any  # [N, features]: a NumPy array or a SciPy CSR array. A row of zeros is a post that lacks these features.


def fit_logistic(
    matrix: Matrix, labels: np.ndarray, weights: np.ndarray, classes: int, inverse_penalties: Sequence[float]
) -> np.ndarray:
    """[features + 1, penalties, classes]: coefficients, with the bias last. The classes count equally."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    fitted = np.zeros((matrix.shape[1] + 1, len(inverse_penalties), classes), dtype=np.float32)
    used = np.arange(matrix.shape[1])
    if issparse(matrix):  # most of its columns are empty, and would only slow the solver down
        used = np.flatnonzero(np.bincount(matrix.indices, matrix.data))
        matrix = matrix[:, used]
    if len(np.unique(labels)) < 2 or not len(used):
        return fitted
    used_and_bias = np.append(used, -1)
    model = LogisticRegression(warm_start=True, class_weight="balanced", max_iter=100)
    for position, inverse_penalty in enumerate(inverse_penalties):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.set_params(C=inverse_penalty).fit(matrix, labels, weights)
        coefficients = np.vstack([model.coef_.T, model.intercept_])
        if len(model.classes_) == 2:  # scikit-learn then gives one column, for the difference of the two logits
            coefficients = coefficients * [-0.5, 0.5]
        fitted[used_and_bias[:, None], position, model.classes_] = coefficients
    return fitted


def apply_logistic(matrix: Matrix, fitted: np.ndarray) -> np.ndarray:
    """[N, penalties, classes] logits. They are zero for a row of zeros, because absence is no evidence."""
    coefficients, bias = fitted[:-1].reshape(len(fitted) - 1, -1), fitted[-1].ravel()
    if issparse(matrix):
        products = matrix @ coefficients
    else:  # NumPy's threads would compete with those of the networks around this, so torch multiplies
        products = (torch.from_numpy(matrix) @ torch.from_numpy(coefficients)).numpy()
    logits = (products + bias) * has_features(matrix)[:, None]
    return logits.reshape(-1, *fitted.shape[1:])


def has_features(matrix: Matrix) -> np.ndarray:
    """[N] booleans: which rows are not all zeros."""
    return np.diff(matrix.indptr) > 0 if issparse(matrix) else np.einsum("nd,nd->n", matrix, matrix) > 0
