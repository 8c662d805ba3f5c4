"""The words of a string column, as a matrix."""

import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer

MAX_WORDS = 4_096


def build_word_matrix(texts: pd.Series) -> sparse.csr_array:
    """Return indicators of the `MAX_WORDS` most frequent words, with shape (n_rows, n_words)."""
    vectorizer = HashingVectorizer(token_pattern=r"[^\W_]+", n_features=2**16, binary=True, norm=None)
    matrix = sparse.csr_array(vectorizer.transform(texts.fillna("")))
    word_counts = pd.Series(matrix.indices).value_counts()
    return matrix[:, word_counts.index[:MAX_WORDS].to_numpy()]
