import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from liquid_service.cli import main
from liquid_service.commands import produce
from liquid_stream.datasets import load_stream


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Unset the LIQUID_ variables, and change to a directory that contains sales.csv."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("LIQUID_")]:
        monkeypatch.delenv(name)
    (tmp_path / "sales.csv").write_text("day;price;shop;sold\n" + "31.01.2024;1,5;a;1\n01.02.2024;;b;0\n" * 50)


def run_produce(arguments):
    return main(["produce", *arguments.split()])


def test_produce_preserves_column_types(start_service, log_settings):
    service = start_service(**log_settings)
    target = "--kafka {kafka} --topic {topic}".format(**log_settings) if log_settings else f"--url {service.url}"
    assert run_produce(f"sales.csv --label sold --passes 2 {target}") == 0
    assert service.wait_for_status(rows_learned=200)["labels"] == [0, 1]
    assert {feature for feature in service.node.view.model.features if isinstance(feature, str)} == {"day", "price"}


def test_built_in_stream_reaches_kafka_in_order(broker, topic):
    assert run_produce(f"phishing --kafka {broker.address} --topic {topic} --batch-size 100 --loop --rows 1500") == 0
    tables = [pa.ipc.open_stream(message.value).read_all() for message in broker.consume_messages(topic)]
    labels = [label for _, y in load_stream("phishing").batches() for label in y]
    assert max(map(len, tables)) == 100
    assert pa.concat_tables(tables)["y"].to_pylist() == (labels * 2)[:1500]


def test_oversized_batch_is_split_into_several_messages(broker, topic):
    table = pd.DataFrame(np.random.default_rng(0).random((300, 900))).add_prefix("x").assign(label=range(300))
    table.to_parquet("wide.parquet")
    assert run_produce(f"wide.parquet --kafka {broker.address} --topic {topic} --batch-size 300") == 0
    bodies = [message.value for message in broker.consume_messages(topic)]
    assert max(map(len, bodies)) <= 1_000_000
    assert [label for body in bodies for label in pa.ipc.open_stream(body).read_all()["y"].to_pylist()] == [*range(300)]


def test_token_is_read_from_service_settings(start_service, tmp_path, capsys):
    service = start_service(teach_token="open-sesame")
    service.token = "open-sesame"
    assert run_produce(f"sales.csv --label sold --url {service.url}") == 1
    assert "stopped after 0 rows" in capsys.readouterr().err
    (tmp_path / "liquid_teach_token").write_text("open-sesame\n")
    assert run_produce(f"sales.csv --label sold --url {service.url} --secrets-dir .") == 0
    service.wait_for_status(rows_learned=100)


def test_invalid_last_line_sends_nothing(start_service, tmp_path, capsys):
    service = start_service()
    (tmp_path / "bad.csv").write_text("x,label\n" + "1.5,a\n" * 5000 + "one,a\n")
    assert run_produce(f"bad.csv --url {service.url}") == 1
    assert "line 5002" in capsys.readouterr().err
    assert run_produce(f"sales.csv --label sold --url {service.url}") == 0
    assert service.wait_for_status(rows_learned=100)["labels"] == [0, 1]


def test_invalid_destination_is_reported_before_connecting(capsys, monkeypatch):
    assert run_produce("sea") == 1
    assert "--url URL, or --kafka" in capsys.readouterr().err
    monkeypatch.setenv("LIQUID_KAFKA_SECURITY_PROTOCOL", "SASL_SSL")
    assert run_produce("sea") == 1
    assert "needs kafka_username and kafka_password" in capsys.readouterr().err


def test_rate_limit_bounds_burst_after_stall():
    current_time = 0.0

    def advance_clock(seconds):
        nonlocal current_time
        current_time += seconds

    send_times = []
    for _ in produce._limit_rate([(50, b"")] * 8, 100, clock=lambda: current_time, sleep=advance_clock):
        send_times.append(current_time)
        if len(send_times) == 3:
            advance_clock(60)
    assert send_times == [0, 0.5, 1, 61, 61, 61.5, 62, 62.5]
