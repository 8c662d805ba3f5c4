import shutil
import threading

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from liquid_service.errors import FatalError
from liquid_service.published.directory import ModelDirectory, PublishedModel, compute_key_digest
from liquid_service.published.loader import ModelLoader
from liquid_stream import KeyedClassifier, LiquidClassifier

NOT_STOPPED = threading.Event()


def list_files(path):
    return sorted(file.relative_to(path).parts for file in path.rglob("*") if file.is_file())


@pytest.fixture(scope="module")
def model_bytes():
    """For each of two labels, a model that predicts it."""
    model = KeyedClassifier(LiquidClassifier(seed=0), "tenant")
    model.learn_many([{"tenant": "old", "amount": 1}, {"tenant": "new", "amount": 1}], ["old", "new"])
    return {label: model.export_key(label) for label in ("old", "new")}


@pytest.fixture
def directory(tmp_path):
    return ModelDirectory(str(tmp_path))


@pytest.fixture
def loader(directory):
    return ModelLoader(directory, KeyedClassifier(LiquidClassifier(seed=0), "tenant"))


def predict_label(loader, key):
    return loader.classifier.predict_one({"tenant": key, "amount": 1})


@given(key=st.text(min_size=1, max_size=1000))
@example(key="../../outside")
@example(key="/")
@example(key="\0" + "x" * 999)
def test_any_key_is_stored_as_text_within_the_directory(tmp_path_factory, key):
    parent = tmp_path_factory.mktemp("parent")
    directory = ModelDirectory(str(parent / "models"))
    directory.publish_model(PublishedModel(key, 3, b"data"))
    digest = compute_key_digest(key)
    assert list_files(parent) == [("models", digest, "3.model"), ("models", digest, "key")]
    assert directory.read_model(digest) == (key, 3, b"data")


@pytest.mark.parametrize("location", ["{uri}", "{uri}/", "{path}/", "a b%20#"])
def test_location_is_a_uri_or_a_path(tmp_path, monkeypatch, location):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "a b%20#"
    ModelDirectory(location.format(uri=path.as_uri(), path=path)).publish_model(PublishedModel("acme", 1, b""))
    assert ModelDirectory(location.format(uri=path.as_uri(), path=path)).list_versions() == {
        compute_key_digest("acme"): 1
    }
    assert len(list_files(path)) == 2


def test_publishing_is_idempotent_and_deletes_older_and_incomplete_files(directory, tmp_path):
    digest = compute_key_digest("acme")
    directory.publish_model(PublishedModel("acme", 9, b"first"))
    (tmp_path / digest / "interrupted.tmp").touch()
    assert directory.list_versions() == {digest: 9}
    for _ in range(2):
        directory.publish_model(PublishedModel("acme", 10, b"second"))
    assert list_files(tmp_path) == [(digest, "10.model"), (digest, "key")]


def test_publishing_an_earlier_version_is_refused(directory):
    directory.publish_model(PublishedModel("acme", 10, b"previous job"))
    with pytest.raises(FatalError, match="must publish to an empty directory"):
        directory.publish_model(PublishedModel("acme", 9, b"new job"))
    assert directory.read_model(compute_key_digest("acme")).data == b"previous job"


def test_loader_follows_new_replaced_and_deleted_models(directory, loader, model_bytes, tmp_path):
    (tmp_path / "README").touch()
    assert not loader.load_changes(NOT_STOPPED)
    for key in "acme", "globex":
        directory.publish_model(PublishedModel(key, 1, model_bytes["old"]))
    assert loader.load_changes(NOT_STOPPED)
    assert not loader.load_changes(NOT_STOPPED)
    directory.publish_model(PublishedModel("acme", 5, model_bytes["new"]))
    assert loader.load_changes(NOT_STOPPED)
    assert (predict_label(loader, "acme"), predict_label(loader, "globex"), loader.version) == ("new", "old", 6)
    shutil.rmtree(tmp_path / compute_key_digest("globex"))
    assert loader.load_changes(NOT_STOPPED)
    assert (predict_label(loader, "globex"), loader.version) == (None, 5)


def test_corrupt_model_keeps_the_previous_one_and_does_not_delay_other_keys(directory, loader, model_bytes):
    directory.publish_model(PublishedModel("acme", 1, model_bytes["old"]))
    loader.load_changes(NOT_STOPPED)
    directory.publish_model(PublishedModel("acme", 2, model_bytes["new"][:-10]))
    directory.publish_model(PublishedModel("globex", 1, model_bytes["new"]))
    loader.load_changes(NOT_STOPPED)
    assert (predict_label(loader, "acme"), predict_label(loader, "globex")) == ("old", "new")
    (error,) = loader.errors
    assert compute_key_digest("acme") in error
    directory.publish_model(PublishedModel("acme", 2, model_bytes["new"]))
    loader.load_changes(NOT_STOPPED)
    assert (predict_label(loader, "acme"), loader.errors) == ("new", [])


def test_model_under_the_digest_of_another_key_is_not_loaded(directory, loader, model_bytes, tmp_path):
    directory.publish_model(PublishedModel("acme", 1, model_bytes["old"]))
    (tmp_path / compute_key_digest("acme")).rename(tmp_path / compute_key_digest("globex"))
    assert not loader.load_changes(NOT_STOPPED)
    assert "does not hold the key" in loader.errors[0]


def test_missing_directory_deletes_no_model(directory, loader, model_bytes, tmp_path):
    directory.publish_model(PublishedModel("acme", 1, model_bytes["old"]))
    loader.load_changes(NOT_STOPPED)
    shutil.rmtree(tmp_path)
    with pytest.raises(FileNotFoundError):
        loader.load_changes(NOT_STOPPED)
    assert predict_label(loader, "acme") == "old"
