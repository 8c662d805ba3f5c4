import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

from liquid_stream.datasets import FileError, FileStream
from liquid_stream.evaluation import diagnostics
from liquid_stream.evaluation.diagnostics.label_order import OrderDetector

ROW_COUNT = 3_000
ROW_INDICES = np.arange(ROW_COUNT)
TIMES = pd.date_range("2024-01-01", periods=ROW_COUNT, freq="h")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def diagnose_frame(tmp_path, monkeypatch):
    monkeypatch.setattr(diagnostics, "MAX_SAMPLE_ROWS", 1_700)  # the file then spans several batches

    def write_and_diagnose(frame, **options):
        frame.to_parquet(tmp_path / "rows.parquet", index=False)
        return diagnostics.diagnose_file(FileStream(tmp_path / "rows.parquet", "label", **options))

    return write_and_diagnose


def generate_rows(rng, class_probabilities=(0.8, 0.2)):
    """Return independent rows in which `signal` predicts the label imperfectly."""
    labels = rng.choice(len(class_probabilities), ROW_COUNT, p=class_probabilities)
    return pd.DataFrame({"signal": rng.normal(2 * labels), "noise": rng.normal(size=ROW_COUNT), "label": labels})


def generate_time_series(rng, persistence):
    values = lfilter([1], [1, -persistence], rng.normal(size=(3, ROW_COUNT)))
    return pd.DataFrame({"price": values[0], "demand": values[1], "label": values.sum(0) > 0})


def generate_sentences(rng, keywords):
    filler = rng.choice([f"word{index}" for index in range(200)], (len(keywords), 6))
    return [" ".join([*words, keyword]) for words, keyword in zip(filler, keywords, strict=True)]


def sort_within_groups(frame, groups, ascending=True):
    return frame.assign(group=groups).sort_values(["group", "label"], ascending=ascending, kind="stable")


@pytest.mark.parametrize("class_probabilities", [(0.5, 0.5), (0.97, 0.03), (0.1,) * 10])
def test_files_sorted_by_label_are_detected(diagnose_frame, rng, class_probabilities):
    frame = generate_rows(rng, class_probabilities).assign(created=TIMES)
    assert diagnose_frame(frame).order.sorted_by is None
    assert diagnose_frame(frame.sort_values("label")).order.sorted_by == "label"
    train_and_test = sort_within_groups(frame, ROW_INDICES > 2_400, ascending=False).drop(columns="group")
    assert diagnose_frame(train_and_test).order.sorted_by == "label"
    blocks = sort_within_groups(frame, ROW_INDICES // 200).drop(columns="group")
    assert diagnose_frame(blocks).order.sorted_by == "blocks"


def test_file_sorted_by_day_and_label_names_the_day(diagnose_frame, rng):
    days = TIMES[np.cumsum(rng.random(ROW_COUNT) < 0.01) * 24]
    assert diagnose_frame(sort_within_groups(generate_rows(rng), days)).order[1:] == ("groups", "group")


def test_file_sorted_by_a_column_is_detected_only_if_the_column_gives_the_label(diagnose_frame, rng):
    frame = generate_rows(rng, (0.5, 0.5))
    assert diagnose_frame(frame.sort_values("signal")).order[1:] == ("column", "signal")
    assert diagnose_frame(frame.sort_values("noise")).order.sorted_by is None
    products = np.cumsum(rng.random(ROW_COUNT) < 0.03)
    frame = frame.assign(product=[f"p{index:03}" for index in products], label=rng.integers(2, size=200)[products])
    assert diagnose_frame(frame).order[1:] == ("column", "product")


def test_independent_rows_in_irregular_long_runs_are_detected(diagnose_frame, rng):
    frame = generate_rows(rng).assign(label=np.cumsum(rng.random(ROW_COUNT) < 0.01) % 2)
    assert diagnose_frame(frame).order.sorted_by == "runs"


@pytest.mark.parametrize("persistence", [0.9, 0.995])
def test_time_series_with_label_runs_is_not_sorted(diagnose_frame, rng, persistence):
    diagnosis = diagnose_frame(generate_time_series(rng, persistence).assign(id=ROW_INDICES))
    assert diagnosis.order.kappa > 0.6
    assert diagnosis.order.sorted_by is None
    assert diagnosis.select_leaks(is_shuffled=False) == []


def test_periodic_label_in_time_order_is_not_sorted_and_its_time_is_no_leak(diagnose_frame, rng):
    diagnosis = diagnose_frame(generate_rows(rng).assign(created=TIMES, label=TIMES.day_of_week >= 5))
    assert diagnosis.order.sorted_by is None
    assert diagnosis.select_leaks(is_shuffled=False) == []
    assert [leak.column for leak in diagnosis.select_leaks(is_shuffled=True)] == ["created"]


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.integers(1, 1_000), st.integers(1, 30))
def test_random_order_is_never_sorted(seed, row_count, class_count):
    rng = np.random.default_rng(seed)
    class_indices = rng.choice(class_count, row_count, p=rng.dirichlet(np.full(class_count, 0.3)))
    detector = OrderDetector(["x"], [], row_count, class_count)
    detector.add_rows(pd.DataFrame({"x": np.sort(rng.random(row_count))}), class_indices)
    assert detector.classify_order().sorted_by is None


@pytest.mark.parametrize("positive_rate", [0.4, 0.02])
def test_each_kind_of_leak_is_named_and_other_columns_are_not(diagnose_frame, rng, positive_rate):
    frame = generate_rows(rng, (1 - positive_rate, positive_rate))
    is_positive = frame["label"].to_numpy() == 1
    magnitudes = rng.random(ROW_COUNT)
    frame = frame.assign(
        delay=np.where(is_positive, magnitudes, -magnitudes),
        band=np.where(is_positive, magnitudes, rng.choice([-2, 2], ROW_COUNT) + magnitudes),
        status=np.where(is_positive, rng.choice(["c", "k"], ROW_COUNT), rng.choice(["a", "f", "z"], ROW_COUNT)),
        refunded=TIMES.where(is_positive & (magnitudes < 0.8)),
        signature=np.where(is_positive, None, "present"),
        note=generate_sentences(rng, np.where(is_positive, rng.choice(["reversed", "disputed"], ROW_COUNT), "")),
        description=generate_sentences(rng, np.where(is_positive & (magnitudes < 0.5), "urgent", "")),
        request=[f"r{index}" for index in rng.permutation(ROW_COUNT)],
        coupon=np.where(magnitudes < 0.01, "x", None),
    )
    assert {leak.column: leak.kind for leak in diagnose_frame(frame).leaks} == {
        "delay": "value",
        "band": "value",
        "status": "value",
        "refunded": "missingness",
        "signature": "missingness",
        "note": "keywords",
    }


def test_leaks_are_found_among_many_classes(diagnose_frame, rng):
    frame = generate_rows(rng, (1 / 15,) * 15)
    frame = frame.assign(
        code=frame["label"] * 7 % 15, note=generate_sentences(rng, "team" + frame["label"].astype(str))
    )
    assert {leak.column for leak in diagnose_frame(frame).leaks} == {"code", "note"}


def test_oversampled_rows_do_not_make_every_column_a_leak(diagnose_frame, rng):
    frame = generate_rows(rng, (0.99, 0.01))
    oversampled = pd.concat([frame, *[frame[frame["label"] == 1]] * 50]).sample(frac=1, random_state=0)
    assert diagnose_frame(oversampled).leaks == []


@pytest.mark.parametrize(
    "generate_target",
    [
        pytest.param(lambda rng, x: x.round(1), id="floats"),
        pytest.param(lambda rng, x: (20 * x).round(), id="signed minutes"),
        pytest.param(
            lambda rng, x: (18 + (x + rng.normal(size=len(x))).rank(pct=True) * 60).round(), id="uniform ages"
        ),
        pytest.param(lambda rng, x: rng.poisson(60, len(x)), id="unpredictable counts"),
        pytest.param(lambda rng, x: rng.geometric(0.05, len(x)), id="skewed counts"),
        pytest.param(lambda rng, x: rng.integers(0, 10**6, len(x)), id="more than the class limit"),
    ],
)
def test_numeric_target_is_refused(diagnose_frame, rng, generate_target):
    frame = generate_rows(rng)
    with pytest.raises(FileError, match="The target is numeric"):
        diagnose_frame(frame.assign(label=generate_target(rng, frame["noise"])))


@pytest.mark.parametrize("zipf_exponent", [0, 1])
def test_integer_coded_classes_are_accepted(diagnose_frame, rng, zipf_exponent):
    weights = np.arange(1.0, 61) ** -zipf_exponent
    labels = rng.choice(60, ROW_COUNT, p=weights / weights.sum())
    keywords = [f"intent{label}" if rng.random() < 0.7 else "" for label in labels]
    intents = pd.DataFrame({"text": generate_sentences(rng, keywords), "topic": labels // 10, "label": labels})
    clusters = pd.DataFrame(rng.normal(rng.normal(size=(60, 5))[labels])).add_prefix("x").assign(label=labels)
    vectors = pd.DataFrame({"embedding": list(rng.normal(size=(ROW_COUNT, 3))), "label": labels})
    for frame in intents, clusters, vectors:
        assert diagnose_frame(frame).leaks == []


def test_ratings_and_declared_categories_are_classes(diagnose_frame, rng):
    frame = generate_rows(rng)
    assert diagnose_frame(frame.assign(label=rng.integers(1, 11, ROW_COUNT) / 2)).leaks == []
    frame["label"] = frame["noise"].round(1)
    assert [leak.column for leak in diagnose_frame(frame, columns={"label": "category"}).leaks] == ["noise"]
