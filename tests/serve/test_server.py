"""What `turing serve` answers."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import turing_jax
from tests.helpers import ROOT, arrays_in, blobs, digits, noise, scenes
from tests.running import encoded, serving
from turing_jax import TuringError
from turing_jax.commands import predict
from turing_jax.data.images.decode import FileBytes
from turing_jax.data.readers import Pictures
from turing_jax.report.pictures import overlaid
from turing_jax.serve.inbox import Inbox

PIXELS = digits()[0]
PNG = encoded(PIXELS[0])


@pytest.fixture(scope="module")
def model(tiny_run):
    return turing_jax.load(tiny_run)


@pytest.fixture(scope="module")
def client(model):
    with serving(model) as client:
        yield client


def close_to(row):
    return {k: pytest.approx(v, abs=1e-4) if isinstance(v, float) else v for k, v in row.items()}


def scraped(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}


def test_rows_are_those_of_predict_with_its_flags(client, model, tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(predict, "tune", lambda **_: None)
    files = {f"{at}.png": encoded(each) for at, each in enumerate([*PIXELS[:38], *noise(2)])}
    frames = [Image.fromarray(each[..., 0]) for each in PIXELS[40:43]]
    files["three.tif"] = encoded(frames[0], "TIFF", save_all=True, append_images=frames[1:])
    files |= {"short.png": PNG[:60], "photo.jpg": encoded(scenes(1)[0], "JPEG"), "a.cr2": PNG}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    flags = ["false-alarm-rate=1/10", "error-rate=0.2", "coverage=0.9", "top=2", "explain"]
    with pytest.raises(TuringError, match="2 of 46"):
        predict.main(
            [f"--model={tiny_run}", "--output=o.jsonl", *(f"--{f}" for f in flags), *files]
        )
    expected = list(map(json.loads, (tmp_path / "o.jsonl").read_text().splitlines()))
    form = [("files", each) for each in files.items()]
    for query in ("&".join(flags), "&".join(flags).replace("-", "_") + "=true"):
        answer = client.post(f"/predict?{query}", files=form).json()
        assert answer == {"model": model.id, "results": list(map(close_to, expected))}
        assert list(answer["results"][0]) == list(expected[0])


@pytest.mark.parametrize(
    "call",
    [
        {"content": PNG},
        {"content": PNG, "headers": {"content-type": "application/x-www-form-urlencoded"}},
        {"content": PNG, "headers": {"content-type": "application/json"}},
        {"content": iter([PNG[:9], PNG[9:]])},
        {"files": {"anything": ("a.png", PNG, "")}},
        {"files": {"file": ("a.txt", PNG, "text/html")}},
    ],
)
def test_a_picture_is_taken_however_it_is_sent(client, model, call):
    (row,) = client.post("/predict", **call).json()["results"]
    assert row["uncertainty"] == pytest.approx(model.predict(PIXELS[:1]).uncertainty[0], abs=1e-4)
    assert list(row) == "path prediction confidence uncertainty p_value flagged error".split()


@pytest.mark.parametrize(
    "call",
    [
        {"content": b""},
        {"json": {"url": "a.png"}},
        {"files": {"files": (None, PNG)}},
        {"files": {"files": ("a.png", PNG)}, "data": {"error_rate": "0.1"}},
        {"content": PNG, "headers": {"content-type": "multipart/form-data"}},
        {"content": PNG, "headers": {"content-type": "multipart/form-data; boundary=x"}},
        {"content": b"--x--\r\n", "headers": {"content-type": "multipart/form-data; boundary=x"}},
        {"files": [("files", ("a.png", PNG))] * 257},
    ],
)
def test_any_other_call_is_shown_a_working_one(client, call):
    answer = client.post("/predict", **call)
    assert answer.status_code in (400, 422)
    assert "curl --data-binary @one.png" in answer.json()["detail"]


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("false_alarm_rate=1e-9", "calibration images"),
        ("false_alarm_rate=1e999999999", "below 1"),
        ("false_alarm_rate=1e-320", "no share"),
        ("error_rate=1e-9", "needs at least"),
        ("error_rate=nan", "above 0"),
        ("coverage=1/0", "coverage"),
        ("coverage=", "coverage"),
        ("top=-1", "top"),
        ("maps", "no maps"),
        ("output=a.csv", "output"),
    ],
)
def test_a_wrong_flag_is_named(client, query, words):
    answer = client.post(f"/predict?{query}", content=PNG)
    assert answer.status_code == 422
    assert words in answer.json()["detail"]


def test_of_eight_at_once_the_two_bad_ones_cost_only_themselves(client, model):
    bodies = [*map(encoded, PIXELS[:6]), PNG[:70], b""]
    with ThreadPoolExecutor(8) as pool:
        *good, short, empty = pool.map(lambda body: client.post("/predict", content=body), bodies)
    found = [each.json()["results"][0]["uncertainty"] for each in good]
    np.testing.assert_allclose(found, model.predict(PIXELS[:6]).uncertainty, atol=1e-4)
    assert (short.status_code, empty.status_code) == (422, 422)
    assert "truncated" in short.json()["detail"] and "it is empty" in empty.json()["detail"]


def test_a_picture_of_20_megabytes_is_scored_and_too_many_frames_are_refused(client):
    large = encoded(Image.fromarray(PIXELS[0, ..., 0]).resize((4500, 4500)), "BMP")
    assert len(large) > 20e6
    assert client.post("/predict", files={"files": large}).json()["results"][0]["error"] == ""
    first, *rest = (Image.fromarray(each[..., 0]) for each in noise(257))
    answer = client.post(
        "/predict", content=encoded(first, "TIFF", save_all=True, append_images=rest)
    )
    assert answer.status_code == 413 and "at most 256" in answer.json()["detail"]


def test_no_name_and_no_body_makes_it_open_a_file(client, tmp_path):
    (real := tmp_path / "real.png").write_bytes(PNG)
    for call in ({"content": bytes(real)}, {"files": {"files": (str(real), b"no picture")}}):
        assert client.post("/predict", **call).status_code == 422


def test_it_describes_itself(client, model):
    facts = client.get("/model").json()
    assert (facts["model"], facts["classes"]) == (model.id, model.class_names)
    assert "swagger" in client.get("/docs").text
    route = client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    assert "error_rate" in [each["name"] for each in route["parameters"]]
    assert "files" in route["requestBody"]["content"]["multipart/form-data"]["schema"]["properties"]


def test_an_inspection_model_draws_its_map_on_request():
    model = turing_jax.load(ROOT / "tests/fixtures/inspect_v5", batch_size=1)
    pixels = arrays_in(ROOT / "tests/fixtures/inspect_v5/expected.npz")["pixels"]
    expected = model.predict(pixels, maps=True)
    form = [("files", ("a.png", each)) for each in (b"?", *map(encoded, pixels))]
    with serving(model) as client:
        bad, *rows = client.post("/predict?maps=true", files=form).json()["results"]
    assert bad["map"] is None
    assert [row["prediction"] for row in rows] == expected.prediction.tolist()
    assert [row["boxes"] for row in rows] == [each.tolist() for each in expected.boxes]
    drawn = Image.open(io.BytesIO(base64.b64decode(rows[1]["map"].partition(",")[2])))
    wanted = overlaid(Image.fromarray(pixels[1]), expected.maps[1], expected.boxes[1])
    np.testing.assert_allclose(drawn, wanted, atol=2)


def test_a_model_of_embeddings_takes_npy_files_and_names_stay_text():
    names, (x, labels) = np.array(['a"b\\', "<i>\n", "é"]), blobs(60, 0)
    model = turing_jax.fit_features(x, names[labels])
    model.batch_size = 1

    def npy(array):
        np.save(file := io.BytesIO(), array)
        return file.getvalue()

    bodies = npy(x[:9]), npy(x[:2, :5]), npy(np.array([{}])), PNG, npy(x[0])
    with serving(model) as client:
        rows = client.post("/predict", files=[("f", ("x", b)) for b in bodies]).json()["results"]
        counted = {key[1] for key in scraped(client) if key[0] == "turing_predictions_total"}
        assert client.post("/predict", content=npy(np.zeros((257, 48)))).status_code == 413
    assert [row["prediction"] for row in rows[:9]] == names[labels[:9]].tolist()
    assert [bool(row["error"]) for row in rows[9:]] == [True, True, True, False]
    assert "(2, 5)" in rows[9]["error"]
    assert counted == {'a"b\\', "<i>\\n", "é"}


def test_a_note_that_python_warns_of_reaches_the_client():
    x, labels = blobs(12, 0)
    with pytest.warns(UserWarning):
        model = turing_jax.fit_features(x, labels)
    model.batch_size = 1
    np.save(file := io.BytesIO(), x[:1])
    with serving(model) as client:
        (note,) = client.post("/predict", content=file.getvalue()).json()["notes"]
    assert "the rate is 7.7%" in note


def test_metrics_count_what_was_answered_and_see_drift(model):
    def send(pixels):
        client.post("/predict", files=[("files", encoded(each)) for each in pixels])
        return scraped(client)

    expected = model.predict(PIXELS[:100])
    with serving(model) as client:
        client.post("/predict", content=b"?")
        client.post("/predict", content=PNG, headers={"origin": "http://elsewhere.test"})
        calm, odd = send(PIXELS[:100]), send(noise(60))
    requests = [calm["turing_requests_total", status] for status in ("200", "422", "403")]
    assert requests == [1, 1, 1] and calm["turing_request_seconds_count",] == 1
    for name, count in zip(*np.unique(expected.prediction, return_counts=True), strict=True):
        assert calm["turing_predictions_total", str(name)] == count
    assert calm["turing_flagged_share",] == expected.flagged.mean()
    assert calm["turing_expected_flagged_share",] == 0.05
    assert calm["turing_unreadable_total",] == calm["turing_model_info", model.id] == 1
    drifting = [sum(v for k, v in each.items() if k[0] == "turing_drift") for each in (calm, odd)]
    assert drifting == [0, 1]


def test_keep_stores_the_doubtful_pictures_once_as_they_came(model, tmp_path):
    pixels = np.concatenate([PIXELS[:60], noise(3)])
    bodies, found = list(map(encoded, pixels)), model.predict(pixels, error_rate=0.05)
    assert found.flagged.sum() < (found.decision == "review").sum() < 60
    form = [("files", ("../../..\\.a b.html", each)) for each in (*bodies, b"no picture")]
    with serving(
        model, inbox=Inbox(tmp_path / "in", 10**6), rates=(None, 0.05, None, None)
    ) as client:
        for _ in range(2):
            client.post("/predict", files=form)
    kept = [path for path in tmp_path.rglob("*") if path.is_file()]
    doubtful = np.flatnonzero(found.decision == "review")
    assert sorted(path.read_bytes() for path in kept) == sorted(bodies[at] for at in doubtful)
    assert {(path.parent.name, path.name[16:]) for path in kept} == {("in", "-_a_b.png")}


def test_a_full_inbox_deletes_nothing_and_goes_on_once_there_is_room(model, tmp_path, capsys):
    (mine := tmp_path / "mine.txt").write_text("x" * 1000)
    bodies = list(map(encoded, noise(5)))
    with serving(model, inbox=Inbox(tmp_path, 1000 + 2 * len(bodies[0]) + 50)) as client:
        assert all(client.post("/predict", content=each).is_success for each in bodies)
        assert len(list(tmp_path.iterdir())) == 3 and scraped(client)["turing_not_kept_total",] == 3
        mine.unlink()
        client.post("/predict", content=bodies[-1])
    assert bodies[-1] in [path.read_bytes() for path in tmp_path.iterdir()]
    assert capsys.readouterr().err.count("it is full") == 1


def test_two_servers_share_an_inboxs_limit_and_it_warns_each_time_it_fills(tmp_path, capsys):
    files = [FileBytes(encoded(each, "BMP")) for each in noise(12)]
    inboxes = [Inbox(tmp_path, 3 * len(files[0].content)) for _ in range(2)]
    for some in (files[:6], files[6:]):
        for number, file in enumerate(some):
            inboxes[number % 2].offer(file, doubtful=True)
        assert len(kept := list(tmp_path.iterdir())) == 3
        assert capsys.readouterr().err.count("it is full") == 2
        for path in kept:
            path.unlink()


def test_every_counter_starts_at_zero(model):
    with serving(model) as client:
        found = scraped(client)
    assert {found["turing_predictions_total", str(name)] for name in model.answers} == {0}
    assert found["turing_requests_total", "503"] == found["turing_switches_total", "failed"] == 0
    assert not [key for key in found if key[0].endswith("_created")]


def test_too_many_pixels_to_map_are_refused_from_the_headers(monkeypatch):
    form = [("files", encoded(Image.new("1", (5000, 4000))))] * 5
    with serving(turing_jax.load(ROOT / "tests/fixtures/inspect_v5", batch_size=1)) as client:
        monkeypatch.setattr(Pictures, "decode", lambda *_: 1 / 0)
        assert client.post("/predict?maps", files=form).status_code == 413


def test_without_keep_no_picture_touches_the_disk(client, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda *_, **__: pytest.fail("a file was made"))
    large = encoded(noise(1, (1500, 1500, 1))[0], "BMP")
    assert client.post("/predict", files={"files": large}).json()["results"][0]["flagged"]
