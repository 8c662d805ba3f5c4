"""Directories of Parquet parts, as Spark writes them."""

import datetime as dt
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from liquid_service.cli import main
from liquid_stream import LiquidClassifier
from liquid_stream.datasets import FileError, FileStream


@pytest.fixture(scope="module")
def spark_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("spark")
    script_path = Path(__file__).with_name("spark_writer.py")
    subprocess.run([sys.executable, script_path, directory], cwd=directory, check=True, timeout=600)
    return directory


@pytest.fixture
def orders_directory(spark_directory):
    return spark_directory / "orders.parquet"


def test_partitioned_directory_yields_its_values_and_partition_columns(orders_directory):
    part_path = next(orders_directory.rglob("part-*.parquet"))
    assert "INT96" in {column.physical_type for column in pyarrow.parquet.ParquetFile(part_path).schema}
    assert (orders_directory / "_SUCCESS").exists()
    assert any(orders_directory.rglob("*.crc"))

    stream = FileStream(orders_directory, "label")
    X, y = next(stream.batches(100))
    assert stream.notes == []
    assert X["month"].tolist() == [2] * 20 + [10] * 20
    rows = X.assign(label=y).set_index("id").sort_index()
    assert rows.index.tolist() == list(range(40))
    assert rows["shop"].fillna("").tolist() == (["a/b: 100%"] * 10 + [""] * 10) * 2
    assert rows["label"].tolist() == ["kept", "returned"] * 20
    assert rows["valid_until"].tolist() == [dt.datetime(9999, 12, 31), dt.datetime(2024, 1, 31, 8, 30)] * 20
    row = rows.loc[3]
    assert row[["price", "revenue", "ordered"]].tolist() == [3.25, 3001.5, dt.datetime(2024, 1, 4)]
    assert row[["customer.age", "customer.address.city"]].tolist() == [23, "Bern"]
    assert (list(row["embedding"]), list(row["tags"]), row["scores"]) == ([3, 0.5], ["sale", "new"], {"risk": 1.5})
    assert [item["price"] for item in row["items"]] == [3, 2.5]


def test_evaluate_and_predict_read_a_partitioned_directory(orders_directory, tmp_path, capsys):
    snapshot = str(tmp_path / "model.liquid")
    assert main(["evaluate", str(orders_directory), "--batch-size", "4", "--save", snapshot, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["columns"].keys() >= {"scores.risk", "items.price.sum", "shop"}
    output_path = tmp_path / "predictions.csv"
    arguments = [str(orders_directory), "--snapshot", snapshot, "--keep", "label", "--output", str(output_path)]
    assert main(["predict", *arguments]) == 0
    predictions = pd.read_csv(output_path)
    assert predictions["prediction"].tolist() == predictions["label"].tolist()
    X, _ = next(FileStream(orders_directory, "label").batches(100))
    expected_confidences = LiquidClassifier.load(snapshot).predict_proba_many(X).max(axis=1)
    assert predictions["confidence"].tolist() == pytest.approx(expected_confidences.tolist(), abs=1e-6)


def test_appended_parts_yield_the_union_of_their_columns(spark_directory):
    X, y = next(FileStream(spark_directory / "appended", "label").batches())
    rows = X.fillna({"channel": ""}).set_index(y).to_dict("index")
    assert rows == {"a": {"amount": 1, "channel": ""}, "b": {"amount": 2.5, "channel": "new"}}


def test_uncommitted_parts_are_skipped(orders_directory, tmp_path):
    directory = shutil.copytree(orders_directory, tmp_path / "orders")
    shutil.copytree(orders_directory, directory / "_temporary")
    assert len(FileStream(directory, "label")) == 40


def test_label_can_be_a_partition_column(orders_directory):
    assert FileStream(orders_directory, "month").classes == [2, 10]


def test_errors_name_the_part_or_the_cause(tmp_path):
    with pytest.raises(FileError, match=r"contains no \.parquet files"):
        FileStream(tmp_path, "label")
    pyarrow.parquet.write_table(pa.table({"x": ["1.5"] * 9, "label": ["a"] * 9}), tmp_path / "part-0.parquet")
    pyarrow.parquet.write_table(pa.table({"x": ["2.5", "many"], "label": ["a"] * 2}), tmp_path / "part-1.parquet")
    with pytest.raises(FileError, match=r"part-1\.parquet, row 2: column 'x' holds 'many'"):
        FileStream(tmp_path, "label")
    pyarrow.parquet.write_table(pa.table({"x": [1], "label": ["a"]}), tmp_path / "part-1.parquet")
    with pytest.raises(FileError, match=r"incompatible column types.*Field x"):
        FileStream(tmp_path, "label")
    (tmp_path / "part-1.parquet").write_bytes(b"PAR1")
    with pytest.raises(FileError, match=r"part-1\.parquet is damaged"):
        FileStream(tmp_path, "label")
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(FileError, match="Delta Lake, whose files include deleted rows"):
        FileStream(tmp_path, "label")
