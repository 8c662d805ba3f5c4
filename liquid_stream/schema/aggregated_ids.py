"""Recognise an id column whose history is already summarised by other columns, such as window aggregates.

The model's own label statistics for an id include every row learned so far. When labels come late, they are fresher in
training than they can be in serving, so the learners would rely on them and neglect the aggregates, which are correct
as of each row's time. Such an id therefore gets no label statistics.
"""

import functools
import re
from collections.abc import Hashable, Iterable

MIN_AGGREGATE_COLUMNS = 2
_ID_WORDS = frozenset(("id", "key", "code"))

_find_words = re.compile(r"[0-9]+[a-z]*|[A-Z]+(?![a-z])|[A-Z]?[a-z]+").findall
_match_aggregate_word = re.compile(
    r"count|cnt|nb|sum|mean|avg|rate|risk|window|rolling|days?|hours?|[0-9]+(?:s|m|min|h|d|w|hours?|days?)"
).fullmatch


def find_aggregated_names(id_names: Iterable[Hashable], column_names: Iterable[Hashable]) -> list[Hashable]:
    """Return the `id_names` whose words occur, with a statistic or a window, in several of `column_names`.

    >>> find_aggregated_names(["card_id", "user"], ["count by card_id, 7d", "CARD_AVG_30DAY", "user_age", "user_score"])
    ['card_id']
    """
    aggregate_words = [_split_words(name) for name in column_names if _is_aggregate_name(name)]
    aggregated_names = []
    for name in id_names:
        entity_words = _split_words(name) - _ID_WORDS
        if entity_words and sum(entity_words < words for words in aggregate_words) >= MIN_AGGREGATE_COLUMNS:
            aggregated_names.append(name)
    return aggregated_names


@functools.lru_cache(2**16)
def _is_aggregate_name(name: Hashable) -> bool:
    return any(map(_match_aggregate_word, _split_words(name)))


@functools.lru_cache(2**12)
def _split_words(name: Hashable) -> frozenset[str]:
    return frozenset(word.lower() for word in _find_words(name)) if isinstance(name, str) else frozenset()
