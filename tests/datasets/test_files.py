import csv
import datetime as dt
import gzip
import io
import json
import subprocess
import sys
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from liquid_stream.datasets import FileError, FileStream
from liquid_stream.datasets.files import csv_reader, json_reader
from liquid_stream.datasets.files.columns import FeatureColumn

CLEAN_CSV = """\
day,price,city,member,kind
2024-01-31,1234.5,Zürich,true,high
2024-02-01,-0.25,"Paris, TX",false,low
2024-02-02,,Zürich,true,high
"""
EXPECTED_ROWS = [
    {"day": pd.Timestamp("2024-01-31"), "price": 1234.5, "city": "Zürich", "member": True, "kind": "high"},
    {"day": pd.Timestamp("2024-02-01"), "price": -0.25, "city": "Paris, TX", "member": False, "kind": "low"},
    {"day": pd.Timestamp("2024-02-02"), "price": None, "city": "Zürich", "member": True, "kind": "high"},
]
GERMAN_CSV = """\
day;price;city;member;kind
31.01.2024;1.234,50;Zürich;TRUE;high
01.02.2024;-0,25;Paris, TX;FALSE;low
02.02.2024;#DIV/0!;Zürich;TRUE;high
"""
HEADER, BODY = CLEAN_CSV.split("\n", 1)


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(csv_reader, "MAX_ROW_BYTES", 256)
    monkeypatch.setattr(json_reader, "CHUNK_CELLS", 16)


def read_rows(path, label="kind", **options):
    stream = FileStream(path, label, **options)
    frame = pd.concat([X.assign(**{label: y}) for X, y in stream.batches(2)])
    assert len(frame) == len(stream)
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def round_trip_column(write_file, values, separator=";", **options):
    """Write `values` as one quoted CSV column, and return them as `FileStream` reads them."""
    text = f"x{separator}kind\n" + "".join(f'"{value}"{separator}a\n' for value in values)
    return [row["x"] for row in read_rows(write_file(text), **options)]


def to_json_lines(rows):
    return "".join(json.dumps(row, default=str) + "\n" for row in rows)


CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "german": GERMAN_CSV,
    "bom and crlf": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "tabs": GERMAN_CSV.replace(";", "\t"),
    "pipes": GERMAN_CSV.replace(";", "|"),
    "no final newline": CLEAN_CSV.rstrip(),
    "blank rows": "\n\n" + CLEAN_CSV.replace("low\n", "low\n\n   \n,,,,\n , ,\n") + ",,,,\n",
    "title": "Sales report,,,,\n,,,,\n" + CLEAN_CSV,
    "title of two lines": '"Sales\nreport"\n\nExported,2024-03-01\n\n' + CLEAN_CSV,
    "excel's separator line": "sep=;\n" + GERMAN_CSV,
    "label name in title": "Target,kind,,,\n" + CLEAN_CSV,
    "spaces before quotes": CLEAN_CSV.replace(',"Paris', ', "Paris').replace("city", ' "city"'),
    "totals with a label": CLEAN_CSV + "Total,1234.25,,2,3\n,,,,\n",
    "group names": "When,What,,Who,\n" + CLEAN_CSV,
    "units and totals": f"{HEADER}\n,$,,,\n{BODY}Total,1234.25,,,\n",
    "units in brackets": f"{HEADER}\n[UTC],EUR,[name],,(class)\n{BODY}",
    "spaces": CLEAN_CSV.replace(",high", ", high ").replace("price,", " price ,").replace(",1234", ", 1234"),
    "separator after each row": CLEAN_CSV.replace("\n", ",\n"),
    "separator after the data only": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "pandas index": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN_CSV.splitlines())),
    "decomposed accent": CLEAN_CSV.replace("ü", "u\u0308", 1),
    "currency": CLEAN_CSV.replace("1234.5", '"$1,234.50"').replace("-0.25", "($0.25)"),
    "letter case": CLEAN_CSV.replace("kind", "KIND").replace("true", "True"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_yield_the_same_rows(write_file, variant):
    assert read_rows(write_file(CSV_VARIANTS[variant])) == EXPECTED_ROWS


def test_all_file_formats_yield_the_same_rows(write_file, tmp_path):
    pyarrow.parquet.write_table(pa.Table.from_pylist(EXPECTED_ROWS), tmp_path / "data.parquet")
    assert read_rows(tmp_path / "data.parquet") == EXPECTED_ROWS
    assert read_rows(write_file(to_json_lines(EXPECTED_ROWS), "data.jsonl")) == EXPECTED_ROWS
    assert read_rows(write_file(gzip.compress(GERMAN_CSV.encode()), "DATA.CSV.GZ")) == EXPECTED_ROWS
    assert read_rows(write_file(gzip.compress(to_json_lines(EXPECTED_ROWS).encode()), "data.jsonl.gz")) == EXPECTED_ROWS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_file_requires_the_encoding_option(write_file, encoding):
    path = write_file(GERMAN_CSV.encode(encoding))
    with pytest.raises(FileError, match=r"not utf-8 text.*--encoding"):
        FileStream(path, "kind")
    assert read_rows(path, encoding=encoding) == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("literals", "expected"),
    [
        (["1,5", "2"], [1.5, 2]),
        (["1.234", "0.5"], [1.234, 0.5]),
        (["1.234", "2,5"], [1234, 2.5]),
        (["1,234", "1,234,567"], [1234, 1234567]),
        (["12,34,567", "1,000.5"], [1234567, 1000.5]),
        (["1\u00a0234,5", "\u22123"], [1234.5, -3]),
        (["1'234.5", "+2"], [1234.5, 2]),
        (["12,5 %", "50 %"], [0.125, 0.5]),
        (["12,5 €", "-3 €"], [12.5, -3]),
        (["12 kg", "3.5 kg"], [12, 3.5]),
        (["1E+03", "inf", "NA", " ", "?"], [1000, None, None, None, None]),
        (["08:30", "1:00 PM"], [30_600, 46_800]),
        (["NA", "DE", "None"], ["NA", "DE", "None"]),
        (["A1", "A2"], ["A1", "A2"]),
        (["1 year", "2 years", "10+ years"], ["1 year", "2 years", "10+ years"]),
    ],
)
def test_literals_parse_to_the_expected_values(write_file, literals, expected):
    assert round_trip_column(write_file, literals) == expected


@pytest.mark.parametrize(
    "date_format",
    ["%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%m/%d/%y %H:%M:%S", "%d %b %Y %H:%M", "%Y/%m/%d %H:%M", "%Y-%m-%dT%H:%MZ"],
)
def test_later_row_determines_the_date_order(write_file, small_chunks, date_format):
    timestamps = [dt.datetime(2024, 2, 1, 14, 30)] * 30 + [dt.datetime(2024, 3, 25, 9, 5)]
    assert round_trip_column(write_file, [timestamp.strftime(date_format) for timestamp in timestamps]) == timestamps


def test_serial_day_numbers_are_dates_if_the_column_name_indicates_a_date(write_file):
    [row] = read_rows(write_file("order_date;DueDate;updates;date;kind\n45292,5;45293;45292;20240101;a\n"))
    assert list(row.values()) == [dt.datetime(2024, 1, 1, 12), dt.datetime(2024, 1, 2), 45292, 20240101, "a"]
    stream = FileStream(write_file("created;paid_at;shippedAt;flat;kind\n45292;45292;45292;45292;a\n"), "kind")
    assert list(stream.columns.values()) == ["date", "date", "date", "number"]
    assert stream.notes[0] == "Column 'created' was read as a spreadsheet's serial dates."


def test_timestamps_with_an_offset_are_converted_to_utc(write_file):
    assert (
        round_trip_column(write_file, ["2024-01-01T12:00+02:00", "2024-01-01T10:00Z"])
        == [dt.datetime(2024, 1, 1, 10)] * 2
    )


def test_ambiguous_value_error_names_the_option_that_resolves_it(write_file):
    with pytest.raises(FileError, match=r"'01/02/2024' in column 'x' can be read two ways; pass --date-order"):
        round_trip_column(write_file, ["01/01/2024", "01/02/2024"])
    assert round_trip_column(write_file, ["01/02/2024"], date_order="month") == [dt.datetime(2024, 1, 2)]
    with pytest.raises(FileError, match=r"'1\.234' in column 'x' can be read two ways; pass --decimal"):
        round_trip_column(write_file, ["1.234"])
    assert round_trip_column(write_file, ["1.234"], decimal=",") == [1234]
    assert round_trip_column(write_file, ["1.234"], separator=",") == [1.234]


def test_decimal_mark_is_inferred_from_another_column(write_file):
    assert read_rows(write_file("a;b;kind\n1.234;0,5;x\n")) == [{"a": 1234, "b": 0.5, "kind": "x"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "has no labelled rows"),
        (
            CLEAN_CSV.replace("kind", "sort"),
            "no column 'kind'; its columns are 'day', 'price', 'city', 'member', 'sort'",
        ),
        (CLEAN_CSV.replace("city", "price"), "line 1: more than one column is named 'price'"),
        (
            CLEAN_CSV + BODY + "\n2024-02-03,about 5,Bern,true,low\n",
            "line 9: column 'price' holds 'about 5'.*--columns 'price=category'",
        ),
        (
            CLEAN_CSV + BODY + "2024-02-30,5,Bern,true,low\n",
            "line 8: column 'day' holds '2024-02-30', which is not a date",
        ),
        (CLEAN_CSV + "2024-02-03,5,Bern", "line 5: .* has 3 field.* and the table has 5"),
        (CLEAN_CSV + "2024-02-03,5,5,Bern,true,low\n", "line 5: .* has 6 field"),
        (CLEAN_CSV.replace(",low", ',"low'), "line 3: a quote is not closed"),
        (CLEAN_CSV.replace(",high", ',"high'), "line 2: a quote is not closed"),
        (CLEAN_CSV.replace("city", ""), "line 2: column 3 holds 'Zürich' but has no name"),
        (CLEAN_CSV + CLEAN_CSV, "line 5: column 'day' holds 'day'"),
        ("kind\na\nb\n", "no column to learn from"),
        (CLEAN_CSV + "x" * 2**22, "line 5: a row may hold at most 2 MiB"),
        ("x,kind\n" + "".join(f"1,{i / 7}\n" for i in range(1001)), "label must be a class"),
    ],
    ids=lambda value: value[-30:],
)
def test_invalid_csv_error_states_location_and_cause(write_file, content, message):
    with pytest.raises(FileError, match=message):
        FileStream(write_file(content), "kind")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"x": 1, "kind": "a",}', "line 3: .* is not JSON"),
        ("[1, 2]", "line 3: .* is a JSON array"),
        ('{"x": [1], "kind": "a"}', "line 3: column 'x' holds '.1.', which is not a number"),
        ('{"x": 1, "kind": ["a"]}', "column 'kind' must hold one value"),
        ('{"x":' * 5000 + "1" + "}" * 5000, "line 3: .* nested too deeply"),
        ('{"x":' * 40 + "1" + "}" * 40, "line 3: .* nested more than 32 deep"),
        ("\n".join(f'{{"word{i}": 1, "kind": "a"}}' for i in range(6000)), "different keys"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_json_lines_error_states_location_and_cause(write_file, line, message):
    with pytest.raises(FileError, match=message):
        FileStream(write_file(f'{{"x": 1.5, "kind": "a"}}\n\n{line}\n', "data.jsonl"), "kind")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.xlsx", b"PK", r"cannot read \.xlsx files"),
        ("data.parquet", b"", "damaged or is not Parquet"),
        ("data.csv.gz", gzip.compress(CLEAN_CSV.encode() * 9)[:-12], "cannot be read"),
        ("data.csv", (CLEAN_CSV + BODY * 400).encode() + b"2024-02-03,5,Z\xfcrich,true,low", "not utf-8"),
        ("data.csv", (CLEAN_CSV + BODY * 400).encode() + b"Z\xfcrich", "not utf-8"),
    ],
    ids=range(5),
)
def test_corrupt_or_unsupported_file_raises_file_error(write_file, name, content, message):
    with pytest.raises(FileError, match=message):
        FileStream(write_file(content, name), "kind")


@pytest.mark.parametrize("name", ["data.csv", "data.jsonl"])
def test_every_batch_has_the_types_of_the_whole_file(write_file, small_chunks, name):
    first_row = {"amount": 1, "late": None, "flag": True, "code": "x", "kind": 1}
    last_row = {"amount": 1.5, "late": "word", "flag": None, "code": 7, "kind": "other"}
    rows = [first_row] * 100 + [last_row]
    content = to_json_lines(rows) if name.endswith(".jsonl") else pd.DataFrame(rows, dtype=object).to_csv(index=False)
    path = write_file(content, name)
    batches = list(FileStream(path, "kind").batches(7))
    assert {tuple(map(str, X.dtypes)) for X, _ in batches} == {("float64", "str", "float64", "str")}
    assert [len(y) for _, y in batches] == [7] * 14 + [3]
    assert [label for _, y in batches for label in y] == ["1"] * 100 + ["other"]
    assert batches[-1][0]["code"].tolist() == ["x", "x", "7"]


@pytest.mark.parametrize("padding", range(8))
def test_quoted_line_breaks_are_preserved_at_any_chunk_boundary(write_file, small_chunks, padding):
    text = "x,kind\r\n" + "\n" * padding + '"a\r\n""b"",\n",y\r\n5" disk,y\r\n' * 200
    assert [row["x"] for row in read_rows(write_file(text.rstrip()))] == ['a\n"b",', '5" disk'] * 200


def test_interpreter_exits_with_a_partially_read_file(write_file):
    path = write_file(gzip.compress((CLEAN_CSV + BODY * 60_000).encode("cp1252"), 1), "data.csv.gz")
    program = f"""
from liquid_stream.datasets import FileStream
batches = FileStream({str(path)!r}, "kind", encoding="cp1252").batches()
next(batches)"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0


def test_late_string_in_a_numeric_column_fails_the_scan(write_file, small_chunks):
    values = [*(i + 0.5 for i in range(500)), "many"]
    with pytest.raises(FileError, match="line 502: column 'x' holds 'many'"):
        round_trip_column(write_file, values)
    with pytest.raises(FileError, match="line 502: column 'x' holds 'many'"):
        round_trip_column(write_file, [*range(500), "many"], columns={"x": "number"})
    assert round_trip_column(write_file, values, text=["x"])[-2:] == ["499.5", "many"]


@pytest.mark.parametrize(
    ("literals", "expected"),
    [
        (["1", "1.0", "-2", "NA", ""], [1, 1, -2]),
        (["0,5", "1"], [0.5, 1.0]),
        (["TRUE", "false"], [True, False]),
        (["007", "7"], ["007", "7"]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["9007199254740993", "1"], [9007199254740993, 1]),
        (["None", "mild"], ["None", "mild"]),
        (["spam", "Spam", "spam", "\uff53pam"], ["spam"] * 4),
    ],
)
def test_labels_have_one_type(write_file, literals, expected):
    stream = FileStream(write_file("x;kind\n" + "".join(f"1;{label}\n" for label in literals)), "kind")
    labels = next(stream.batches())[1].tolist()
    assert [(label, type(label)) for label in labels] == [(label, type(label)) for label in expected]
    assert len(stream) == len(expected)


def test_json_keeps_quoted_labels_and_flattens_objects(write_file):
    rows = [{"a": {"b": 1}, "kind": "1"}, {"c": "2.5", "kind": "2"}]
    assert read_rows(write_file(to_json_lines(rows), "data.jsonl")) == [
        {"a.b": 1, "c": None, "kind": "1"},
        {"a.b": None, "c": 2.5, "kind": "2"},
    ]


def test_sparse_json_keys_are_parsed_only_in_chunks_that_contain_them(write_file, small_chunks, monkeypatch):
    chunk_count = 0
    narrow_styles = FeatureColumn._narrow_styles

    def count_chunk(column, texts):
        nonlocal chunk_count
        chunk_count += 1
        return narrow_styles(column, texts)

    monkeypatch.setattr(FeatureColumn, "_narrow_styles", count_chunk)
    rows = [{f"key{i}": i, "kind": "a"} for i in range(20)]
    absent_values = {f"key{i}": None for i in range(20)}
    assert read_rows(write_file(to_json_lines(rows), "data.jsonl")) == [absent_values | row for row in rows]
    assert chunk_count == 20


def test_parquet_keeps_its_types(tmp_path):
    columns = {
        "zip": pa.array(["10001"]).dictionary_encode(),
        "money": [Decimal("1.50")],
        "day": [dt.date(2024, 1, 2)],
        "day_string": pa.array(["2024-01-02"], pa.large_string()),
        "duration": [dt.timedelta(minutes=1)],
        "point": [{"x": 3}],
        "kind": ["1"],
    }
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "data.parquet")
    day = dt.datetime(2024, 1, 2)
    assert read_rows(tmp_path / "data.parquet") == [
        {"zip": "10001", "money": 1.5, "day": day, "day_string": day, "duration": 60, "point.x": 3, "kind": "1"}
    ]


def test_notes_report_dropped_columns_and_skipped_rows(write_file):
    body = "".join(f"user{i},,{i},7,{'a' if i else ''}\n" for i in range(1200))
    stream = FileStream(write_file("id,nothing,x,secret,kind\n" + body), "kind", ignore=["SECRET"])
    assert stream.columns == {"id": "category", "x": "number"}
    assert [note.split(":")[0] for note in stream.notes] == [
        "Column 'nothing' was left out",
        "Skipped 1 row(s) with no label.",
    ]


def test_last_total_row_is_retained_if_other_rows_start_with_total(write_file):
    rows = read_rows(write_file("area,kind\nTotal,a\nEast,b\nTotal,a\n"))
    assert [row["area"] for row in rows] == ["Total", "East", "Total"]


def test_model_columns_determine_names_and_kinds(write_file):
    model_columns = {"zip": "category", "Size": "number", "order_date": "date"}
    stream = FileStream(
        write_file("id,ZIP,size,Order Date\n007,10001,2,45292\n"), model_columns=model_columns, keep=["id"]
    )
    [(X, passthrough)] = stream.iter_unlabelled_chunks()
    assert X.to_dict("records") == [{"zip": "10001", "Size": 2, "order_date": dt.datetime(2024, 1, 1)}]
    assert passthrough.to_pylist() == [{"id": "007"}]
    with pytest.raises(FileError, match="line 2: column 'size' holds 'big', which is not a number"):
        FileStream(write_file("zip,size\n1,big\n"), model_columns=model_columns)


def test_context_runs_are_partitioned_into_train_and_test_rows(write_file, small_chunks):
    seasons = ["dry"] * 200 + ["wet"] * 300 + ["dry"] * 100
    path = write_file("season,x,kind\n" + "".join(f"{season},{i},{i % 2}\n" for i, season in enumerate(seasons)))
    stream = FileStream(path, "kind", context="season")
    test_sets = stream.sample_test_contexts(seed=1)
    train_values = [[x for X, _ in batches for x in X["x"]] for batches in stream.iter_train_contexts(16, seed=1)]
    assert [test_set.name for test_set in test_sets] == ["dry (1)", "wet", "dry (2)"]
    runs = [range(200), range(200, 500), range(500, 600)]
    for test_set, values, run in zip(test_sets, train_values, runs, strict=True):
        assert sorted([*test_set.X["x"], *values]) == list(run)
        assert 0.1 < len(test_set) / len(run) < 0.3


def test_context_column_with_too_many_runs_is_rejected(write_file):
    with pytest.raises(FileError, match=r"line 52: .*sort the file"):
        FileStream(write_file("c,x,kind\n" + "a,1,y\nb,1,y\n" * 40), "kind", context="c")


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    rows=st.lists(
        st.tuples(
            st.none() | st.floats(allow_nan=False, allow_infinity=False),
            st.text('ab ,;|"\n=é', max_size=6).map(lambda text: f"<{text}>"),
            st.integers(-3, 3),
        ),
        max_size=12,
    ),
    separator=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    line_terminator=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_rows_round_trip_through_any_csv_dialect(tmp_path_factory, rows, separator, decimal, line_terminator, quoting):
    rows = [(0.5, "<>", 0), *rows]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=line_terminator, quoting=quoting)
    writer.writerow(["x", "note", "kind"])
    writer.writerows(["" if x is None else repr(x).replace(".", decimal), note, kind] for x, note, kind in rows)
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(text.getvalue().encode())
    assert [tuple(row.values()) for row in read_rows(path)] == rows


@pytest.mark.parametrize("indent", [None, 2])
def test_json_array_yields_the_same_rows_as_json_lines(write_file, monkeypatch, indent):
    monkeypatch.setattr(json_reader, "MAX_ROW_BYTES", 256)
    text = json.dumps(EXPECTED_ROWS * 20, default=str, indent=indent)
    assert read_rows(write_file(text, "data.json")) == EXPECTED_ROWS * 20
    with pytest.raises(FileError, match="not closed"):
        FileStream(write_file(text[:-1], "data.json"), "kind")


def test_units_row_is_skipped_in_an_unlabelled_file(write_file):
    stream = FileStream(
        write_file("price,city\nEUR,\n1.5,Bern\n2,Rome\n"), model_columns={"price": "number", "city": "category"}
    )
    assert [X["price"].tolist() for X, _ in stream.iter_unlabelled_chunks()] == [[1.5, 2]]
    assert stream.notes == ["Line 2 holds units and was skipped."]


def test_vector_of_another_length_fails_the_scan(write_file):
    rows = [{"emb": [i, 2], "kind": "a"} for i in range(20)] + [{"emb": [1, 2, 3], "kind": "a"}]
    with pytest.raises(FileError, match=r"line 21: column 'emb' holds .* not a list of 2 numbers"):
        FileStream(write_file(to_json_lines(rows), "data.jsonl"), "kind")


def test_columns_option_overrides_a_kind_and_ignores_a_nested_object(write_file):
    path = write_file(to_json_lines([{"zip": 10115, "user": {"age": 3, "name": "x"}, "kind": "a"}]), "data.jsonl")
    assert read_rows(path, columns={"ZIP": "category", "user": "ignore"}) == [{"zip": "10115", "kind": "a"}]
