import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from liquid_service.errors import RejectedError
from liquid_service.messages import EventReader, MessageReader
from liquid_service.settings import Settings
from liquid_stream import LimitError, LiquidClassifier
from liquid_stream.datasets import FileStream
from liquid_stream.parsing.json_depth import MAX_JSON_DEPTH, check_json_depth

BRACKETED_TEXT = st.text('[]{}"\\a', max_size=200)


@given(st.lists(st.tuples(st.booleans(), BRACKETED_TEXT), min_size=1, max_size=4), st.integers(-3, 3))
def test_depth_counts_only_brackets_outside_strings(levels, excess):
    value = 0
    for depth in range(MAX_JSON_DEPTH + excess):
        is_object, text = levels[depth % len(levels)]
        value = {text: value} if is_object else [text, value]
    if excess > 0:
        with pytest.raises(LimitError, match="128 levels"):
            check_json_depth(json.dumps(value).encode())
    else:
        assert check_json_depth(json.dumps(value).encode()) is None


@pytest.fixture(params=[1000, 1_000_000])
def recursion_limit(request):
    previous_limit = sys.getrecursionlimit()
    sys.setrecursionlimit(request.param)
    yield
    sys.setrecursionlimit(previous_limit)


@pytest.mark.usefixtures("recursion_limit")
@pytest.mark.parametrize("depth", [129, 5000, 200_000])
def test_every_json_reader_applies_the_same_limit(depth, tmp_path):
    nested = "[" * depth + "]" * depth
    for encoding in "utf-8", "utf-16":
        with pytest.raises(RejectedError, match="nested"):
            MessageReader(Settings()).read_message(f'{{"x": {{"a": {nested}}}, "y": 1}}'.encode(encoding))
    event_reader = EventReader(Settings(kafka="127.0.0.1:1", label_field="y"))
    with pytest.raises(RejectedError, match="128 levels"):
        event_reader.read_events(f'{{"a": {nested}, "y": 1}}'.encode(), None, False)
    (tmp_path / "rows.jsonl").write_text(f'{{"a": {nested}, "y": 1}}')
    with pytest.raises(ValueError, match=r"line 1: .*128 levels"):
        FileStream(tmp_path / "rows.jsonl", "y")
    model = LiquidClassifier()
    model.learn_one({"a": nested}, 1)
    assert model.kinds == {"a": "category"}
