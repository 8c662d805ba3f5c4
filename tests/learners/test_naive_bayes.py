"""Compare `NaiveBayes` with scikit-learn's."""

import numpy as np
import pytest
from sklearn.naive_bayes import MultinomialNB

from liquid_stream.learners import naive_bayes
from liquid_stream.learners.naive_bayes import NaiveBayes
from tests.learners.blocks import compute_scores, create_inputs, learn_rows

WORDS_PER_ROW = 4


def generate_words(rng, y, vocabulary_size):
    """Return word indices of shape (n_rows, WORDS_PER_ROW). Each class prefers its own range of words."""
    offsets = rng.geometric(8 / vocabulary_size, (len(y), WORDS_PER_ROW))
    return (offsets + y[:, None] * vocabulary_size // 8) % vocabulary_size


def create_text_inputs(words):
    inputs = create_inputs(ids=words)
    inputs.fixed_scale_block.tokens["cell_fraction"] = 1 / WORDS_PER_ROW
    return inputs


def count_words(words, vocabulary_size):
    """A word has a different key in each column."""
    return np.eye(vocabulary_size)[words].reshape(len(words), -1)


@pytest.mark.parametrize("n_classes", [2, 20])
def test_scores_match_multinomial_naive_bayes(n_classes):
    rng = np.random.default_rng(0)
    y = rng.integers(n_classes, size=1200)
    words = generate_words(rng, y, 40)
    counts = count_words(words, 40)
    is_known = counts[:1000].any(0)
    w = rng.uniform(0.5, 2, 1000)
    learner = NaiveBayes()
    learner.cells = np.zeros(naive_bayes.MAX_CELLS, naive_bayes.CELL_DTYPE)  # so that no count is evicted
    learn_rows(learner, create_text_inputs(words[:1000]), y[:1000], n_classes, w)

    reference = MultinomialNB(alpha=naive_bayes.SMOOTHING, fit_prior=False).fit(counts[:1000, is_known], y[:1000], w)
    test_counts = counts[1000:, is_known]
    expected = reference.predict_log_proba(test_counts) / np.sqrt(test_counts.sum(1, keepdims=True))
    expected = np.maximum(expected - expected.max(1, keepdims=True), naive_bayes.MIN_SCORE)
    scores = compute_scores(learner, create_text_inputs(words[1000:]), n_classes)[0]
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_growing_table_retains_classes_that_arrive_in_turn():
    rng = np.random.default_rng(0)
    y = np.repeat(np.arange(4) * 2, 1000)
    learner = learn_rows(NaiveBayes(), create_text_inputs(generate_words(rng, y, 800)), y, 8)
    assert len(learner.cells) > naive_bayes.MIN_CELLS
    assert learner.class_totals.sum() == pytest.approx(learner.cells["count"].sum())
    assert learner.class_totals.sum() > 0.95 * WORDS_PER_ROW * len(y)
    predictions = compute_scores(learner, create_text_inputs(generate_words(rng, y, 800)), 8)[0].argmax(1)
    assert np.mean(predictions == y) > 0.95


def test_full_table_admits_new_frequent_words():
    rng = np.random.default_rng(0)
    unique_words = np.arange(2 * naive_bayes.MAX_CELLS).reshape(-1, 64) + 1000
    inputs = create_inputs(ids=unique_words)
    inputs.fixed_scale_block.tokens["cell_fraction"] = 1 / 64
    learner = learn_rows(NaiveBayes(), inputs, rng.integers(2, size=len(unique_words)), 2, block_size=4096)
    assert len(learner.cells) == naive_bayes.MAX_CELLS
    assert learner.used_cell_count > 0.9 * naive_bayes.MAX_CELLS

    y = np.arange(100) % 2
    inputs = create_text_inputs(np.tile(y[:, None], WORDS_PER_ROW))
    np.testing.assert_array_equal(compute_scores(learn_rows(learner, inputs, y, 2), inputs, 2)[0].argmax(1), y)


def test_counts_are_halved_before_float32_stops_counting():
    inputs = create_text_inputs(np.zeros((40, WORDS_PER_ROW), int))
    learner = learn_rows(NaiveBayes(), inputs, np.zeros(40, int), 1, np.full(40, 2.0**19))
    assert 0 < learner.cells["count"].max() <= naive_bayes.MAX_CLASS_TOTAL


def test_categories_are_ignored():
    learner = learn_rows(NaiveBayes(), create_inputs(ids=np.zeros((10, 2), int)), np.arange(10) % 2, 2)
    assert not len(learner.cells)
