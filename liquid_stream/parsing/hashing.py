"""Hash categories and words to 64-bit keys (Weinberger et al., 2009). A model stores only the keys.

A key is eight bytes, little-endian. It is odd for a whole value or word, and even for a character n-gram.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

from ..errors import LimitError
from .literals import (
    MAX_LITERAL_LENGTH,
    MAX_TEXT_LENGTH,
    MISSING_MARKERS,
    casefold_text,
    normalize_text,
    parse_json_list,
)
from .values import LIST_TYPES, normalize_value

KEY_BYTES = 8
MISSING_KEY = bytes(KEY_BYTES)
MAX_NESTING_DEPTH = 32
KEY_CACHE_SIZE = 2**15
CHAR_NGRAM_LENGTH = 4
"""A word is also hashed as character n-grams of this length, which it shares with its inflections and misspellings."""
MAX_WORDS_WITH_NGRAMS = 64
"""Only this many distinct words at the start of a text get character n-grams."""
MAX_TAGS = 10_000
"""Only this many scalars at the start of a list are read as tags."""

_find_words = re.compile(r"[\w\u0300-\u036f\u0900-\u0eff]{1,32}|[^\w\s]").findall
_search_bigram_script = re.compile("[\u0e00-\u0eff\u2e80-\u9fff]").search
"""Finds Thai, Lao, Chinese and Japanese characters, of which `_find_words` returns whole clauses."""
_match_integral_decimal = re.compile(r"(-?[0-9]+)\.0+").fullmatch
_BOOLEAN_ALIASES = {"true": "1", "false": "0"}


def canonicalize_category(value: Any) -> str:
    """Return the string that all equivalent literals of a category or label map to.

    Codes of one or two characters, such as `A` and `a`, remain case-sensitive.

    >>> [canonicalize_category(value) for value in (" High. ", 10115.0, "10115", "A")]
    ['high', '10115', '10115', 'A']
    """
    if not isinstance(value, str):
        return str(int(value)) if value % 1 == 0 else repr(float(value))
    casefolded = casefold_text(value).removesuffix(".")
    if match := _match_integral_decimal(casefolded):
        return match[1]
    if len(casefolded) > 2 or casefolded in ("no", "ok"):
        return _BOOLEAN_ALIASES.get(casefolded, casefolded)
    return normalize_text(value)


def hash_token(text: str, is_whole_token: bool = True) -> bytes:
    """Return the key of `text`. Its lowest bit is `is_whole_token`."""
    digest = blake2b(text.encode(errors="surrogatepass"), digest_size=KEY_BYTES).digest()
    return bytes([digest[0] & 0xFE | is_whole_token]) + digest[1:]


class _CategoryKeyCache(dict[Any, bytes]):
    """Maps a category to its key, and a missing marker such as n/a to `MISSING_KEY`. Long strings are not cached.

    If `exact` is true, strings are hashed verbatim and only the empty string is missing.
    """

    def __init__(self, exact: bool) -> None:
        self.exact = exact

    def __missing__(self, value: str | float) -> bytes:
        if not isinstance(value, str):
            key = hash_token(canonicalize_category(value))
        elif self.exact:
            key = hash_token(value) if value else MISSING_KEY
        else:
            key = MISSING_KEY if casefold_text(value) in MISSING_MARKERS else hash_token(canonicalize_category(value))
        if len(self) >= KEY_CACHE_SIZE:
            self.clear()
        if not isinstance(value, str) or len(value) <= MAX_LITERAL_LENGTH:
            self[value] = key
        return key


hash_category = _CategoryKeyCache(exact=False).__getitem__
hash_exact_category = _CategoryKeyCache(exact=True).__getitem__


def hash_text(value: Any, rounds_integers: bool = False) -> bytes:
    """Return the concatenated keys of a text's distinct words and their n-grams, or of a list's distinct tags.

    If `rounds_integers` is true, each integer in a list is first rounded to a float.
    """
    items = parse_json_list(value) if isinstance(value, str) else value
    if isinstance(items, LIST_TYPES):
        tags = itertools.islice(_iter_tags(items, "", 0, rounds_integers), MAX_TAGS)
        tag_keys = map(hash_category, dict.fromkeys(tags))
        return b"".join(key for key in tag_keys if key != MISSING_KEY)
    text = casefold_text(value[:MAX_TEXT_LENGTH]) if isinstance(value, str) else canonicalize_category(value)
    if text in MISSING_MARKERS:
        return b""
    word_keys = list(map(_hash_word, dict.fromkeys(_find_words(text))))
    keys_without_ngrams = [keys[:KEY_BYTES] for keys in word_keys[MAX_WORDS_WITH_NGRAMS:]]
    return b"".join(word_keys[:MAX_WORDS_WITH_NGRAMS] + keys_without_ngrams)


def is_truncated(value: Any) -> bool:
    """Return whether `value` is a string longer than `MAX_TEXT_LENGTH` or a list longer than `MAX_TAGS`."""
    if isinstance(value, str):
        return len(value) > MAX_TEXT_LENGTH
    return isinstance(value, LIST_TYPES) and len(value) > MAX_TAGS


@functools.lru_cache(KEY_CACHE_SIZE)
def _hash_word(word: str) -> bytes:
    """Return the key of `word`, followed by the keys of its character n-grams."""
    padded_word = f"<{word}>"
    ngram_length = 2 if _search_bigram_script(word) else CHAR_NGRAM_LENGTH
    ngrams = (padded_word[i : i + ngram_length] for i in range(len(padded_word) - ngram_length + 1))
    ngram_keys = (hash_token(ngram, is_whole_token=False) for ngram in ngrams if ngram != padded_word)
    return hash_token(word) + b"".join(ngram_keys)


def _iter_tags(value: Any, prefix: str, depth: int, rounds_integers: bool) -> Iterator[str]:
    """Yield a tag for each scalar in a nested list. The scalars in a dict are prefixed with their key: `sku=a1`."""
    if depth > MAX_NESTING_DEPTH:
        raise LimitError(f"a list is nested more than {MAX_NESTING_DEPTH} deep")
    value = normalize_value(value)
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _iter_tags(item, f"{prefix}{name}=", depth + 1, rounds_integers)
    elif isinstance(value, LIST_TYPES):
        for item in value:
            yield from _iter_tags(item, prefix, depth + 1, rounds_integers)
    elif isinstance(value, int):
        yield prefix + canonicalize_category(float(value) if rounds_integers else value)
    elif isinstance(value, str | float) and value == value:
        yield prefix + (value if isinstance(value, str) else canonicalize_category(value))
