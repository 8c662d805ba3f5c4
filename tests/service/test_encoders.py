"""Images through the service and the commands, with a real encoder."""

import base64
import csv
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as triton

from liquid_service.cli import main
from liquid_service.client import encode_arrow, encode_json
from liquid_stream.encoders import load_encoder
from tests.sample_images import MINILM_MODEL_ID, RESNET_MODEL_ID, load_digit_images
from tests.service.harness import ZERO_JOIN_COUNTS, wait_for_fatal_error


class BackboneSpy:
    """Records the size of each batch that `encoder` embeds, and blocks embedding while `unblocked` is clear."""

    def __init__(self, encoder):
        self.encoder = encoder
        self.backbone = encoder.backbone
        self.batch_sizes = []
        self.unblocked = threading.Event()
        self.unblocked.set()

    def embed_images(self, images):
        self.batch_sizes.append(len(images))
        self.unblocked.wait(60)
        return self.backbone.embed(images)


@pytest.fixture
def spy(monkeypatch):
    encoder = load_encoder(RESNET_MODEL_ID)
    encoder._cache.clear()
    spy = BackboneSpy(encoder)
    monkeypatch.setattr(encoder, "backbone", encoder.backbone._replace(embed=spy.embed_images))
    return spy


def test_image_classes_added_at_runtime_survive_a_restart(start_service_process, start_service):
    service = start_service_process(encoder=f"image={RESNET_MODEL_ID}")
    service.post_and_parse("/learn", encode_arrow(*load_digit_images([0, 1], 20)))
    service.post_and_parse("/learn", encode_json(*load_digit_images([0, 1], 10, offset=20)))
    for row in load_digit_images([4], 30)[0]:
        service.post_and_parse("/learn", row["image"], params={"y": "digit 4"})
    service.wait_for_status(rows_learned=90)
    service.kill()
    service = start_service(state_dir=service.state_dir)
    service.wait_for_status(rows_learned=90)
    X, y = load_digit_images([0, 1, 4], 10, offset=60)
    predictions = service.post_and_parse("/predict", encode_json(X))["predictions"]
    assert np.mean(np.array(predictions) == y) >= 0.85
    assert service.post_and_parse("/predict", X[0]["image"])["predictions"] == predictions[:1]
    client = triton.InferenceServerClient(service.url.removeprefix("http://"))
    tensor = triton.InferInput("image", [30], "BYTES").set_data_from_numpy(np.array([x["image"] for x in X], object))
    assert [label.decode() for label in client.infer("liquid", [tensor]).as_numpy("predictions")] == predictions
    client.close()
    response = service.post("/learn", content=X[0]["image"][:60], params={"y": "x"})
    assert response.status_code == 422
    assert "'image' in row 0 is a corrupt image" in response.text
    service.stop()
    restarted = start_service(state_dir=service.state_dir, encoder={"image": MINILM_MODEL_ID})
    assert "other weights" in wait_for_fatal_error(restarted)


def test_rows_are_encoded_once_and_buffered_as_vectors(start_service, spy):
    service = start_service(encoder={"image": RESNET_MODEL_ID})
    X, y = load_digit_images([0, 1], 4)
    service.post_and_parse("/learn", encode_json(X[:4], y[:4]))
    service.wait_for_status(rows_learned=4)
    service.post_and_parse("/predict", json.loads(encode_json(X[4:])) | {"ids": [*range(4)]})
    service.wait_for_status(late_labels=ZERO_JOIN_COUNTS | {"waiting": 4})
    service.stop()
    for file in sorted(service.state_dir.glob("snapshots/*"))[1:]:  # forces a replay of the log
        file.unlink()
    spy.encoder._cache.clear()
    assert sum(spy.batch_sizes) == 8
    restarted = start_service(state_dir=service.state_dir)
    restarted.post_and_parse("/label", {"ids": [*range(4)], "y": y[4:]})
    restarted.wait_for_status(rows_learned=8)
    assert sum(spy.batch_sizes) == 8 + 4


def test_event_images_are_encoded_once(start_service, broker, kafka_settings, topic, spy):
    X, y = load_digit_images([0, 1], 4)
    broker.create_topic(topic)
    texts = [base64.b64encode(x["image"]).decode() for x in X] + ["junk"]
    broker.produce_records((topic, {"id": i, "item": {"photo": text}}) for i, text in enumerate(texts))
    service = start_service(**kafka_settings, label_field="y", id_field="id", encoder={"item.photo": RESNET_MODEL_ID})
    service.wait_for_status(late_labels=ZERO_JOIN_COUNTS | {"waiting": 9}, rejected=1)
    spy.encoder._cache.clear()
    broker.produce_records((topic, {"id": i, "y": label}) for i, label in enumerate(y))
    assert service.wait_for_status(rows_learned=8)["columns"] == {"item.photo": "vector"}
    assert sum(spy.batch_sizes) == 8


def test_slow_encoder_does_not_block_health_checks_and_batches_requests(start_service, spy):
    service = start_service(encoder={"image": RESNET_MODEL_ID})
    X, _ = load_digit_images([2], 8)
    spy.unblocked.clear()
    with ThreadPoolExecutor(8) as pool:
        status_codes = pool.map(lambda x: service.post("/predict", content=x["image"]).status_code, X)
        service.wait_until(lambda: len(spy.encoder._pending) == 8, "the requests")
        assert service.get("/healthz").status_code == service.get("/readyz").status_code == 200
        spy.unblocked.set()
        assert set(status_codes) == {200}
    assert len(spy.batch_sizes) <= 2


def test_commands_read_a_directory_with_one_subdirectory_per_class(start_service, tmp_path, capsys, spy):
    image_directory = tmp_path / "images"
    model_path = str(tmp_path / "model.liquid")
    for index, (x, label) in enumerate(zip(*load_digit_images([0, 1], 24), strict=True)):
        (image_directory / label).mkdir(parents=True, exist_ok=True)
        (image_directory / label / f"{index}.PNG").write_bytes(x["image"])
    for ignored_name in ".DS_Store", "digit 0/._0.PNG", "digit 0/notes.txt":
        (image_directory / ignored_name).write_text("x")
    evaluate_arguments = ["evaluate", str(image_directory), "--batch-size", "4", "--forest-rows", "0", "--json"]
    assert main(evaluate_arguments) == 1
    assert "--encoder" in capsys.readouterr().err
    assert main([*evaluate_arguments, "--encoder", f"photo={RESNET_MODEL_ID}", "--save", model_path]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["rows"], result["columns"], len(result["notes"])) == (48, {"photo": "vector"}, 1)
    assert main(["predict", str(image_directory), "--snapshot", model_path]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert sum(row["path"].startswith(row["prediction"]) for row in rows) >= 46
    assert sum(spy.batch_sizes) == 48
    service = start_service(encoder={"image": RESNET_MODEL_ID})
    assert main(["produce", str(image_directory), "--url", service.url]) == 0
    service.wait_for_status(rows_learned=48)
    (image_directory / "digit 1" / "cut.png").write_bytes(x["image"][:60])
    assert main(["predict", str(image_directory), "--snapshot", model_path]) == 1
    assert "digit 1/cut.png: column 'photo' is a corrupt image" in capsys.readouterr().err
