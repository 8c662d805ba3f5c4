"""Both operators on promptly labelled events, with pyspark's in-memory state in place of a JVM."""

import functools
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from liquid_service.errors import FatalError
from liquid_service.spark import SparkSettings
from liquid_service.spark.__main__ import parse_arguments
from liquid_service.spark.events import KeyRecord, merge_records
from liquid_service.training.keyed_updater import MIN_STEP_ROWS
from liquid_stream import KeyedClassifier, LiquidClassifier
from liquid_stream.keyed.key_model import KeyModel
from tests.service.spark.simulation import FIELDS, SimulatedJob
from tests.service.tenant_events import TENANTS, export_models, generate_events, get_true_label, run_library_loop

EVENTS = generate_events(200)
ACME_EVENTS = generate_events(2 * MIN_STEP_ROWS, tenants=["acme"], labelled_fraction=1)


@functools.cache
def get_expected_results():
    model, probabilities = run_library_loop(EVENTS)
    return export_models(model), probabilities


@pytest.fixture(scope="module")
def single_batch_job(tmp_path_factory):
    return SimulatedJob(tmp_path_factory.mktemp("models")).send_events(EVENTS)


@settings(max_examples=4)
@given(boundaries=st.sets(st.integers(1, len(EVENTS) - 1), min_size=1, max_size=4), is_cached=st.booleans())
def test_results_equal_the_library_for_any_micro_batch_boundaries(
    tmp_path_factory, single_batch_job, boundaries, is_cached
):
    job = SimulatedJob(tmp_path_factory.mktemp("models"), max_key_memory_bytes=2**30 if is_cached else 1)
    job.send_micro_batches([("events", event, 0) for event in EVENTS], boundaries)
    assert (job.read_models(), job.list_probabilities()) == get_expected_results()
    for prediction, expected in zip(job.predictions, single_batch_job.predictions, strict=True):
        assert prediction == expected | {"novelty": pytest.approx(expected["novelty"])}
    assert not job.dead_letters


def test_each_key_predicts_its_own_rule_and_labels(tmp_path):
    job = SimulatedJob(tmp_path).send_events(EVENTS)
    job.predictions.clear()
    queries = [{"tenant": tenant, "amount": amount, "channel": "a"} for tenant in TENANTS for amount in (-1.5, 1.5)]
    job.send_events([*queries, {"tenant": "unknown", "amount": 1.5}])
    predictions = {prediction["id"]: prediction["prediction"] for prediction in job.predictions}
    labels = [*(get_true_label(query["tenant"], query["amount"]) for query in queries), None]
    assert predictions == {f"events:0:{offset}": label for offset, label in enumerate(labels, len(EVENTS))}
    assert {prediction["model_version"] for prediction in job.predictions} == {
        0,
        *job.directory.list_versions().values(),
    }


def test_events_of_several_keys_in_one_record_keep_their_index_as_id(tmp_path):
    job = SimulatedJob(tmp_path).send_events([[{"tenant": tenant, "amount": 1} for tenant in "abab"]])
    expected_ids = ["events:0:0", "events:0:0:1", "events:0:0:2", "events:0:0:3"]
    assert sorted(prediction["id"] for prediction in job.predictions) == expected_ids


def test_invalid_records_are_dead_lettered_and_change_no_model(tmp_path):
    invalid_values = [
        b"{not json",
        {"amount": 1, "label": "low-0"},
        {"tenant": ["acme"], "amount": 1, "label": "low-0"},
        [{"amount": 1}, 5],
    ]
    job = SimulatedJob(tmp_path).send_events([*EVENTS[:100], *invalid_values, None, *EVENTS[100:]])
    assert (job.read_models(), job.list_probabilities()) == get_expected_results()
    dead_letters = sorted(job.dead_letters, key=lambda dead_letter: dead_letter["offset"])
    assert [dead_letter["offset"] for dead_letter in dead_letters] == list(range(100, 104))
    assert (dead_letters[0]["code"], dead_letters[0]["value"]) == ("malformed", b"{not json")
    reasons = ["neither JSON", "key is missing", "is a list", "2 events were"]
    for dead_letter, reason in zip(dead_letters, reasons, strict=True):
        assert reason in dead_letter["reason"]


def test_row_that_the_model_refuses_is_dead_lettered_and_the_rest_of_its_step_is_learned(tmp_path):
    events = [{"tenant": "acme", "amount": index, "label": index % 2} for index in range(MIN_STEP_ROWS)]
    events[5]["label"] = 2
    job = SimulatedJob(tmp_path, max_classes=2).send_events(events)
    (dead_letter,) = job.dead_letters
    assert (dead_letter["key"], dead_letter["offset"], dead_letter["code"]) == ("acme", 5, "limit")
    assert json.loads(dead_letter["value"]) == {"x": {"tenant": "acme", "amount": 5}, "y": 2}
    assert LiquidClassifier.from_bytes(job.read_models()["acme"]).rows_learned == MIN_STEP_ROWS - 1


def fail_after_learning(monkeypatch, is_failing, error_class=ZeroDivisionError):
    """Raise from the library after it has modified the model, if `is_failing` is true for one of the rows."""
    learn_batch = KeyedClassifier._learn_batch

    def learn_and_fail(self, rows, *arguments, **options):
        result = learn_batch(self, rows, *arguments, **options)
        if any(map(is_failing, rows)):
            raise error_class
        return result

    monkeypatch.setattr(KeyedClassifier, "_learn_batch", learn_and_fail)


def test_unexpected_exception_rejects_only_its_row(tmp_path, monkeypatch):
    """The expected model is that of a job in which the same row is refused before it changes the model."""
    first_step = ACME_EVENTS[:MIN_STEP_ROWS]
    second_step = [{"tenant": "acme", "defect": 1, "label": "third"}, *ACME_EVENTS[MIN_STEP_ROWS + 1 :]]
    expected_job = SimulatedJob(tmp_path / "expected", max_classes=2).send_events(first_step + second_step)
    second_step[0]["label"] = "low-0"
    fail_after_learning(monkeypatch, lambda row: "defect" in row)
    job = SimulatedJob(tmp_path / "models", max_classes=2).send_events(first_step).send_events(second_step)
    (dead_letter,) = job.dead_letters
    assert (dead_letter["offset"], dead_letter["code"]) == (MIN_STEP_ROWS, "internal")
    assert job.read_models() == expected_job.read_models()
    assert list(job.directory.list_versions().values()) == [len(ACME_EVENTS) - 1]


@pytest.mark.parametrize(
    ("is_failing", "error_class"), [(lambda row: True, ZeroDivisionError), (lambda row: "amount" in row, MemoryError)]
)
def test_exception_that_no_row_causes_fails_the_task(tmp_path, monkeypatch, is_failing, error_class):
    job = SimulatedJob(tmp_path)
    with monkeypatch.context() as patch:
        fail_after_learning(patch, is_failing, error_class)
        with pytest.raises(error_class):
            job.send_events(ACME_EVENTS)
    assert not job.dead_letters
    assert job.send_events(ACME_EVENTS).read_models() == export_models(run_library_loop(ACME_EVENTS)[0])


def test_key_that_only_adds_to_its_partial_step_does_not_deserialize_its_model(tmp_path, monkeypatch):
    job = SimulatedJob(tmp_path, max_key_memory_bytes=1).send_events(ACME_EVENTS[:MIN_STEP_ROWS])
    with monkeypatch.context() as patch:
        patch.setattr(KeyModel, "from_bytes", None)
        job.send_events(ACME_EVENTS[MIN_STEP_ROWS:-1])
    assert job.send_events(ACME_EVENTS[-1:]).read_models() == export_models(run_library_loop(ACME_EVENTS)[0])


def test_keys_start_from_a_saved_model(tmp_path):
    initial_model = LiquidClassifier(seed=3)
    initial_model.learn_many([{"amount": -1.0}, {"amount": 1.0}] * 20, ["low-0", "high-0"] * 20)
    initial_model.save(tmp_path / "initial")
    events = [{"tenant": "acme", "amount": 1.0}, *ACME_EVENTS]
    job = SimulatedJob(tmp_path / "models", start_from=tmp_path / "initial", max_key_memory_bytes=1)
    job.send_events(events[:5]).send_events(events[5:20]).send_events(events[20:])
    expected_model, expected_probabilities = run_library_loop(events, initial_model)
    assert job.predictions[0]["prediction"] == "high-0"
    assert (job.read_models(), job.list_probabilities()) == (export_models(expected_model), expected_probabilities)


def test_executor_refuses_another_saved_model_than_the_driver_read(tmp_path):
    LiquidClassifier(seed=1).save(tmp_path / "initial")
    job = SimulatedJob(tmp_path / "models", start_from=tmp_path / "initial")
    LiquidClassifier(seed=2).save(tmp_path / "initial")
    with pytest.raises(FatalError, match="differs from the file that the driver read"):
        job.send_events(EVENTS[:1])


def test_nested_key_within_features_field_is_not_a_feature(tmp_path):
    job = SimulatedJob(tmp_path, features_field="after", key_field="after.account.id")
    job.send_events([{"op": "c", "after": {"account": {"id": 7, "age": 3}, "label": "low"}}] * MIN_STEP_ROWS)
    assert list(LiquidClassifier.from_bytes(job.read_models()["7"]).kinds) == ["account.age"]


def test_record_key_selects_the_model(tmp_path):
    job = SimulatedJob(tmp_path, key_field="@key").send_events([{"amount": 1, "label": "low"}] * MIN_STEP_ROWS, b"acme")
    assert list(LiquidClassifier.from_bytes(job.read_models()["acme"]).kinds) == ["amount"]


def test_partitions_are_merged_by_timestamp_and_keep_their_offset_order():
    locations = [(0, 0, 10), (1, 0, 20), (0, 1, 30), (0, 2, 5), (1, 1, 40)]
    records = [KeyRecord(f"t:{partition}", offset, time, []) for partition, offset, time in locations]
    assert merge_records(msgspec.json.encode([record]) for record in reversed(records)) == records


@pytest.mark.parametrize("overrides", [{"shared_model": True}, {"max_keys": 10}, {"encoder": "text=name"}])
def test_settings_that_spark_lacks_are_refused(overrides):
    with pytest.raises(ValueError, match=f"{', '.join(overrides)} cannot be set on Spark"):
        SparkSettings(publish_to="models", **FIELDS | overrides)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "key_field: Field required"),
        (["--key-field", "queue"], "must differ from id_field and label_field"),
        (["--key-field", "tenant", "--max-records", "0"], "expected a positive integer"),
    ],
)
def test_job_reports_invalid_flags(flags, message, capsys):
    required_flags = [
        "--kafka=unused.invalid",
        "--topic=t",
        "--label-field=queue",
        "--publish-to=m",
        "--checkpoint-dir=c",
    ]
    with pytest.raises(SystemExit):
        parse_arguments([*required_flags, *flags])
    assert message in capsys.readouterr().err
