"""Parse strings that represent numbers, dates, lists and missing values."""

import datetime as dt
import functools
import json
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from .json_depth import check_json_depth

_SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!")
MISSING_MARKERS = frozenset({"", "n/a", "nan", "null", "?", *_SPREADSHEET_ERRORS})
"""The casefolded strings that denote a missing value in any column."""
NUMERIC_MISSING_MARKERS = frozenset({"na", "none", "nat", "-"})
"""These denote a missing value only among numbers and dates. Elsewhere, "NA" may be Namibia and "-" a minus sign."""
ALL_MISSING_MARKERS = MISSING_MARKERS | NUMERIC_MISSING_MARKERS
DECIMAL_MARKS = (".", ",")
DATE_ORDERS = ("day", "month")
"""The component that comes first in a date such as 01/02/2024."""
STYLES_BY_KIND = {"number": DECIMAL_MARKS, "date": DATE_ORDERS}
UNIT_PREFIX = "unit:"
VECTOR_PREFIX = "vector:"
MIN_SENTENCE_WORDS = 3
MAX_LITERAL_LENGTH = 64
MAX_TEXT_LENGTH = 100_000
"""Only this many characters at the start of a text are read, and a longer string is not parsed as a JSON object."""


class ParsedValue(NamedTuple):
    """The type of a value and its possible numeric interpretations.

    Attributes
    ----------
    value_type
        One of `missing`, `number`, `moment` (a date object), `word`, `sentence`, `tags`, `vector:LENGTH`, `object`
        and `unreadable`. For a string that parses, one of `digits`, `numeral`, `unit:UNIT`, `date`, `bracket` (an
        interval), `base64` and `code` (a category that may resemble a number, such as an IP address).
    numbers_by_style
        The number, or the seconds since the Unix epoch, in each style in which the value is valid. A style is one of
        `DECIMAL_MARKS` or `DATE_ORDERS`. The key is None if the number does not depend on a style.
    """

    value_type: str
    numbers_by_style: Mapping[str | None, float] = {}

    def resolve_number(self, style: str | None = None) -> float | None:
        """Return the number on which all styles agree, or else the number in `style`, or None if there is none.

        If `style` is None, 1.234 is read as in JSON, but 1,234 is ambiguous.
        """
        numbers = self.numbers_by_style
        if len(set(numbers.values())) == 1:
            return next(iter(numbers.values()))
        if style is None and abs(numbers.get(".", 0)) < abs(numbers.get(",", 0)):
            style = "."
        return numbers.get(style)

    def restrict_to_style(self, style: str) -> ParsedValue:
        """Return a copy without the interpretations that require another style."""
        number = self.numbers_by_style.get(style, self.numbers_by_style.get(None))
        return ParsedValue(self.value_type, {} if number is None else {None: number})


MISSING = ParsedValue("missing")


def normalize_text(text: str) -> str:
    """Apply Unicode NFC, replace no-break spaces and strip whitespace, so that strings that look equal are equal."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip()


def casefold_text(text: str) -> str:
    """Apply Unicode NFKC, strip whitespace and casefold, which removes differences of letter case and width."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def parse_literal(text: str) -> ParsedValue:
    """Parse a string as a missing marker, a number, a date or an interval, or else classify it as a word or sentence.

    >>> parse_literal("1.234,5 €").resolve_number()
    1234.5
    >>> parse_literal("1,234").numbers_by_style
    {'.': 1234.0, ',': 1.234}
    >>> parse_literal("N/A").value_type
    'missing'
    """
    return _parse_literal_cached(text) if len(text) <= MAX_LITERAL_LENGTH else _parse_literal_uncached(text)


def _parse_literal_uncached(text: str) -> ParsedValue:
    casefolded = casefold_text(text[:MAX_TEXT_LENGTH])
    if casefolded in ALL_MISSING_MARKERS:
        return MISSING
    if len(casefolded) <= MAX_LITERAL_LENGTH:
        parsed_value = _parse_number(casefolded) or _parse_datetime(casefolded) or _parse_interval(casefolded)
        if parsed_value:
            return parsed_value._replace(value_type="code") if _match_ipv4_address(casefolded) else parsed_value
        if _is_base64_number(text):
            return ParsedValue("base64")
    return ParsedValue("sentence" if _is_sentence(casefolded) else "word")


_parse_literal_cached = functools.lru_cache(2**14)(_parse_literal_uncached)


def parse_json_list(text: str) -> list[Any] | None:
    """Parse a JSON array, which is how CSV and Open Inference encode a list. Return None for any other string."""
    return _parse_json(text) if text.startswith("[") and text.endswith("]") else None


def parse_json_object(text: str) -> dict[str, Any] | None:
    """Parse a JSON object of at most `MAX_TEXT_LENGTH` characters. Return None for any other string."""
    return _parse_json(text) if text.startswith("{") and len(text) <= MAX_TEXT_LENGTH else None


def _parse_json(text: str) -> Any:
    with suppress(ValueError):  # invalid JSON, or JSON that exceeds the depth limit, remains a string
        check_json_depth(text.encode(errors="surrogatepass"))
        return json.loads(text)
    return None


_IDEOGRAPHS_AND_KANA = "\u2e80-\u2fdf\u3040-\u9fff\U00020000-\U0003ffff"
_UNSPACED_ALPHABETS = "\u0e00-\u109f\u1780-\u17ff"
"""Thai, Lao, Tibetan, Myanmar and Khmer."""
_CLAUSE_PUNCTUATION = ",.;!?~ \u3001\u3002"
_search_unspaced_sentence = re.compile(
    f"[{_IDEOGRAPHS_AND_KANA}](?:[a-z0-9]*+[{_IDEOGRAPHS_AND_KANA}{_CLAUSE_PUNCTUATION}]){{4}}"
    f"|[{_UNSPACED_ALPHABETS}][{_UNSPACED_ALPHABETS}{_CLAUSE_PUNCTUATION}\u200b]{{7}}"
).search
"""Finds about three words in a script without spaces: five ideographs or eight letters, counting punctuation."""


def _is_sentence(text: str) -> bool:
    return len(text.split(None, MIN_SENTENCE_WORDS)) >= MIN_SENTENCE_WORDS or bool(_search_unspaced_sentence(text))


_match_padded_base64 = re.compile(r"(?:[\w+/]{4}){0,5}[\w+/]{2}[\w+/=]=", re.ASCII).fullmatch
_match_unpadded_base64 = re.compile(r"[A-Z/][\w+/]{3}|[A/][\w+/]{3}(?:[\w+/]{4}){1,4}", re.ASCII).fullmatch


def _is_base64_number(text: str) -> bool:
    """Return whether `text` resembles the base64 of a big-endian integer, as Kafka Connect writes a Decimal."""
    has_regular_case = text.isupper() or text[1:].islower()
    return bool(_match_padded_base64(text) or (_match_unpadded_base64(text) and not has_regular_case))


_match_ipv4_address = re.compile(r"(?:(?:25[0-5]|2[0-4]\d|1?\d?\d)(?:\.(?!$)|$)){4}").fullmatch
_BOOLEAN_LITERALS = {"true": 1.0, "false": 0.0}
_match_integer = re.compile(r"[-+]?[0-9]+").fullmatch
_match_amount = re.compile(
    r"(?P<sign>[-+]?)(?:[$€£¥₹] ?)?(?P<inner_sign>[-+]?)"
    r"(?P<digits>inf|infinity|[.,]?[0-9][0-9.,' ]*?(?:e[-+]?[0-9]+)?)"
    r"(?: ?(?P<percent>%)| ?[$€£¥₹]| ?(?P<degrees>°\w?)| (?P<unit>[^\d\s]{1,8}))?"
).fullmatch
_GROUPED_NUMBER_MATCHERS = {
    ".": re.compile(r"(?:[1-9]\d{0,2}(?:,\d\d)*(?:[, ']\d{3})+|\d*)(?:\.\d*)?(?:e[-+]?\d+)?|inf|infinity").fullmatch,
    ",": re.compile(r"(?:[1-9]\d{0,2}(?:[. ']\d{3})+|\d*)(?:,\d*)?(?:e[-+]?\d+)?|inf|infinity").fullmatch,
}
_SEPARATOR_TRANSLATIONS = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}


def _parse_number(text: str) -> ParsedValue | None:
    """Parse an integer, a boolean, a time of day, or an amount with digit grouping and a currency, percent or unit."""
    if _match_integer(text):
        return ParsedValue("digits", {None: float(text)})
    number = _BOOLEAN_LITERALS.get(text, _parse_time_of_day(text))
    if number is not None:
        return ParsedValue("numeral", {None: number})
    if text.startswith("(") and text.endswith(")"):  # accounting notation for a negative amount
        text = f"-{text[1:-1]}"
    match = _match_amount(text.replace("\u2212", "-"))
    if not match:
        return None
    sign = -1 if "-" in (match["sign"], match["inner_sign"]) else 1
    digits = match["digits"]
    divisor = 100 if match["percent"] else 1
    numbers_by_style: dict[str | None, float] = {
        decimal_mark: sign * float(digits.translate(_SEPARATOR_TRANSLATIONS[decimal_mark])) / divisor
        for decimal_mark in DECIMAL_MARKS
        if _GROUPED_NUMBER_MATCHERS[decimal_mark](digits)
    }
    if not numbers_by_style:
        return None
    unit = match["degrees"] or match["unit"]
    return ParsedValue(UNIT_PREFIX + unit if unit else "numeral", numbers_by_style)


_match_interval = re.compile(
    r"(?:(?P<low>[0-9]+(?:\.[0-9]+)?)(?: - | ?\u2013 ?| to )|(?P<open>[<>]=? ?))?"
    r"(?P<high>[0-9]+(?:\.[0-9]+)?)(?P<percent> ?%)?(?(low)|(?(open)|\+))"
).fullmatch


def _parse_interval(text: str) -> ParsedValue | None:
    """Parse an interval such as 1 - 10%, <5 or 3+ to its midpoint or its only bound. It votes like a word."""
    match = _match_interval(text)
    if not match:
        return None
    midpoint = (float(match["low"] or match["high"]) + float(match["high"])) / 2
    divisor = 100 if match["percent"] else 1
    return ParsedValue("bracket", {None: midpoint / divisor})


_match_time = re.compile(r"(\d\d?):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?: ?([ap])m)?", re.ASCII).fullmatch
_match_datetime = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d"
    r"|\d\d?[ -][a-z]{3,9}[ -](?:\d{4}|\d\d)|[a-z]{3,9} \d\d?,? \d{4})(?:(?:,? +|t)(.+?)(?: ?(?:z|utc|gmt))?)?",
    re.ASCII,
).fullmatch
_YEAR_FIRST_FORMATS: dict[str | None, tuple[str, ...]] = {None: ("%Y %m %d",)}
_YEAR_LAST_FORMATS: dict[str | None, tuple[str, ...]] = {
    None: ("%d %b %Y", "%d %b %y", "%d %B %Y", "%b %d %Y", "%B %d %Y"),
    "day": ("%d %m %Y", "%d %m %y"),
    "month": ("%m %d %Y", "%m %d %y"),
}


def to_epoch_seconds(timestamp: dt.datetime) -> float:
    """Convert to seconds since the Unix epoch. A naive datetime is interpreted as UTC."""
    return (timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=dt.UTC)).timestamp()


def _parse_time_of_day(text: str) -> float | None:
    """Parse a time in 12-hour or 24-hour notation to seconds since midnight."""
    match = _match_time(text)
    if not match:
        return None
    hour = int(match[1])
    meridiem = match[4]
    if hour > (12 if meridiem else 23):
        return None
    if meridiem:
        hour = hour % 12 + (12 if meridiem == "p" else 0)
    return 3600 * hour + 60 * int(match[2]) + float(match[3] or 0)


def _parse_datetime(text: str) -> ParsedValue | None:
    match = _match_datetime(text)
    if not match:
        return None
    with suppress(ValueError):
        return ParsedValue("date", {None: to_epoch_seconds(dt.datetime.fromisoformat(text.upper()))})
    midnight_by_style = _parse_date_by_style(match[1])
    time_of_day = _parse_time_of_day(match[2] or "0:00")
    if not midnight_by_style or time_of_day is None:
        return None
    return ParsedValue("date", {style: midnight + time_of_day for style, midnight in midnight_by_style.items()})


@functools.lru_cache(4096)
def _parse_date_by_style(text: str) -> dict[str | None, float]:
    """Return the date as seconds since the Unix epoch, for each date order in which it is valid."""
    space_separated = " ".join(re.findall(r"\w+", text))
    formats_by_style = _YEAR_FIRST_FORMATS if text[:4].isdigit() else _YEAR_LAST_FORMATS
    seconds_by_style = {}
    for style, date_formats in formats_by_style.items():
        if style == "month" and "." in text:  # dot-separated dates are not written month first
            continue
        for date_format in date_formats:
            with suppress(ValueError):
                seconds_by_style[style] = to_epoch_seconds(dt.datetime.strptime(space_separated, date_format))
    return seconds_by_style
