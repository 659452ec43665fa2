"""What the review page is given, and what it writes."""

import hashlib
import io
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import adjusted_rand_score

import turing_jax
from tests.helpers import ROOT, arrays_in, blobs, digits, noise, rows_in, save_digits
from tests.running import asked, encoded, reviewing
from turing_jax import TuringError
from turing_jax.data.discovery.decision_log import DecisionLog
from turing_jax.data.discovery.listing import read_listing
from turing_jax.data.discovery.manifest import Hints
from turing_jax.heads import defect_maps
from turing_jax.posthoc.neighbours import unit
from turing_jax.review import queue
from turing_jax.review.queue import doubtful_labels

ODD_NAMES = ["50%.png", "a#1.png", "b?.png", "c+d é.png", "=x;-y.png", "<b>.png"]


@pytest.fixture
def folder(tmp_path):
    for name, pixels in zip(ODD_NAMES, digits()[0], strict=False):
        (tmp_path / name).write_bytes(encoded(pixels))
    return tmp_path


def cards_of(client):
    return {card["name"].rpartition("/")[2]: card for card in asked(client).json()["cards"]}


def label(client, card, name):
    return asked(client, "decisions", changes={card["key"]: {"decision": "relabel", "label": name}})


def picture(client, path):
    return np.asarray(Image.open(io.BytesIO(client.get(path).raise_for_status().content)))


def test_any_file_is_shown_as_the_model_saw_it_and_its_label_lands_on_it(model, folder):
    pixels = digits()[0][..., 0]
    Image.fromarray(pixels[6].astype(np.uint16) * 257).save(folder / "deep.tif")
    first, second = map(Image.fromarray, pixels[7:9])
    first.save(folder / "two.tif", save_all=True, append_images=[second])
    shutil.copy(folder / "50%.png", folder / "copy.png")
    (folder / "bad.png").write_text("?")
    names = [*ODD_NAMES, "deep.tif", "two.tif[0]", "two.tif[1]"]
    table = folder / "reviewed.csv"
    with pytest.warns(UserWarning, match="bad.png"), reviewing(model, [folder], table) as client:
        cards = cards_of(client)
        assert cards.keys() == set(names)
        for at, name in enumerate(names):
            for view in ("small", "large"):
                shown = picture(client, f"/pictures/{view}/{cards[name]['key']}")
                np.testing.assert_array_equal(shown, pixels[at])
            label(client, cards[name], f"-{at} =1")
    for row in rows_in(table):
        assert row["label"].startswith("'-") and not row["path"].startswith("=")
    found = {entry.name: entry.label for entry in read_listing(table, Hints()).splits["train"]}
    assert found == {name: f"-{at} =1" for at, name in enumerate(names)}
    assert rows_in(table)[0]["sha256"] == hashlib.sha256(encoded(pixels[0])).hexdigest()


def test_the_flagged_come_first_and_then_the_least_confident(model, tmp_path):
    pixels = np.concatenate([digits()[0][:50], noise(5)])
    for at, each in enumerate(pixels):
        (tmp_path / f"{at}.png").write_bytes(encoded(each))
    with reviewing(model, [tmp_path], tmp_path / "r.csv") as client:
        cards = cards_of(client)
        like = client.post("/api/like", json=[cards["3.png"]["key"]]).json()
    order, found = [int(name[:-4]) for name in cards], model.predict(pixels)
    flagged, rest = np.split(order, [found.flagged.sum()])
    assert found.flagged[flagged].all() and (np.diff(found.uncertainty[flagged]) <= 1e-4).all()
    assert (np.diff(found.confidence[rest]) >= -1e-5).all()
    assert [card["label"] for card in cards.values()] == list(map(str, found.prediction[order]))
    assert like[0] == cards["3.png"]["key"] and len(set(like)) == 55


def test_a_new_class_is_one_block_even_where_it_is_not_flagged():
    known, (x, labels) = unit(blobs(200, 0)[0]), blobs(3000, 1, range(6))
    x, flagged = unit(x), (labels > 2) & (np.arange(3000) % 3 > 0)
    grouped = queue.with_their_like(x, flagged, known)
    assert grouped[labels > 2].all() and grouped[labels < 3].mean() < 0.02
    few = np.flatnonzero(grouped)[:60]
    numbers = queue.blocks_of(x[few], known.mean(0))
    for new in (3, 4, 5):
        own = numbers[labels[few] == new]
        assert (own == (block := np.median(own))).mean() > 0.8
        assert set(labels[few][numbers == block]) == {new}
    numbers = queue.blocks_of(x, known.mean(0))  # more than are clustered at once
    assert len(set(numbers)) == 6 and adjusted_rand_score(labels, numbers) > 0.99


def test_decisions_follow_the_content_and_nothing_else_in_the_table_is_lost(model, folder):
    table = folder / "out" / "reviewed.csv"
    with reviewing(model, [folder], table) as client:
        one, two, three, *_ = (cards_of(client)[name] for name in ODD_NAMES)
        label(client, one, " Glass ")
        assert label(client, two, "glass").json()["decisions"][two["key"]]["label"] == "Glass"
        # As a spreadsheet saves it, with a column of the user's own, while the page is open.
        head, *lines = table.read_text().replace(",", ";").splitlines()
        table.write_text("\r\n".join([f"{head};note", *(f"{x};mine" for x in lines)]), "utf-8-sig")
        asked(client, "decisions", changes={three["key"]: {"decision": "discard"}})
    (folder / ODD_NAMES[0]).rename(folder / "renamed.png")
    (folder / ODD_NAMES[1]).unlink()
    with reviewing(model, [folder], table) as client:
        assert cards_of(client)["renamed.png"]["key"] in asked(client).json()["decisions"]
        asked(client, "undo")
    kept = [(row["path"], row["label"], row["note"]) for row in rows_in(table)]
    assert kept == [("../50%.png", "Glass", "mine"), ("../a#1.png", "Glass", "mine")]


def test_a_change_that_fails_changes_nothing(model, folder, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    with reviewing(model, [folder], table := folder / "r.csv") as client:
        card, other, *_ = cards_of(client).values()
        label(client, card, "a")
        before = table.read_bytes()
        for name in ("", " ", "a\nb", "x" * 101):
            assert label(client, other, name).status_code == 422
        both = {key: {"decision": "discard"} for key in (other["key"], "0" * 64)}
        assert asked(client, "decisions", changes=both).status_code == 422
        monkeypatch.setattr("os.fsync", full)
        assert "No space left" in label(client, other, "b").json()["detail"]
        assert list(asked(client).json()["decisions"]) == [card["key"]]
    assert table.read_bytes() == before


def test_an_output_that_is_another_table_is_refused_untouched(tmp_path):
    (table := tmp_path / "labels.csv").write_text("path,label\na.png,cat\n")
    with pytest.raises(TuringError, match="no table of a review"):
        DecisionLog(table)
    assert list(tmp_path.iterdir()) == [table]
    assert table.read_text() == "path,label\na.png,cat\n"


def test_it_serves_no_file_but_its_pictures(model, folder):
    (secret := folder / ".secret.png").write_bytes(encoded(noise(1)[0]))
    with reviewing(model, [folder], folder / "r.csv") as client:
        key = cards_of(client)["50%.png"]["key"]
        escaped = str(secret).replace("/", "%2F")
        paths = f"pictures/large/{escaped}", escaped, "..%2Freview.py", "training/0", "training/-1"
        assert all(client.get(f"/{path}").is_client_error for path in paths)
        (folder / "50%.png").unlink()
        (folder / "50%.png").symlink_to(secret)
        assert "has changed" in client.get(f"/pictures/large/{key}").json()["detail"]


def test_an_inspection_shows_maps_and_speaks_of_defects(tmp_path):
    fixture = ROOT / "tests/fixtures/inspect_v5"
    expected = arrays_in(fixture / "expected.npz")
    for at, pixels in enumerate(expected["pixels"]):
        (tmp_path / f"{at}.png").write_bytes(encoded(pixels))
    with reviewing(
        turing_jax.load(fixture, batch_size=1), [tmp_path], tmp_path / "r.csv"
    ) as client:
        cards = cards_of(client)
        assert asked(client).json()["classes"] == ["ok", "defective"]
        drawn = picture(client, f"/pictures/map/{cards['1.png']['key']}").astype(int)
    assert [cards[f"{at}.png"]["label"] for at in (0, 1)] == expected["prediction"].tolist()
    red, _, blue = drawn[np.unravel_index(expected["maps"][1].argmax(), drawn.shape[:2])]
    assert red > blue + 50


def test_a_large_pictures_map_is_drawn_at_the_size_that_is_shown(tmp_path, monkeypatch):
    Image.new("RGB", (3000, 1500)).save(tmp_path / "large.png")
    model, sizes = turing_jax.load(ROOT / "tests/fixtures/inspect_v5", batch_size=1), []
    with reviewing(model, [tmp_path], tmp_path / "r.csv") as client:
        monkeypatch.setattr(defect_maps, "boxes", lambda mask, _: sizes.append(mask.shape) or [])
        drawn = picture(client, f"/pictures/map/{cards_of(client)['large.png']['key']}")
    assert sizes == [drawn.shape[:2]] == [(512, 1024)]


@pytest.mark.slow
def test_a_runs_doubtful_labels_are_shown_with_other_training_pictures(small_vit, tmp_path):
    pets, run = save_digits(tmp_path / "pets", {0: "cat", 1: "dog"}, each=15), tmp_path / "run"
    (pets / "cat/3.png").rename(pets / "dog/wrong.png")
    model = turing_jax.fit(pets, None, small_vit, config="photos", workdir=run)
    doubts = doubtful_labels(model)
    with reviewing(model, doubts, tmp_path / "r.csv", doubts=doubts) as client:
        name, card = next(iter(cards_of(client).items()))
        assert (name, card["label"], card["verdict"][-14:]) == (
            "wrong.png",
            "dog",
            "looks like cat",
        )
        assert [each["label"] for each in card["nearest"]] == ["cat"] * 3
        first = card["nearest"][0]
        shown = picture(client, f"/training/{first['number']}")
    np.testing.assert_array_equal(shown, model.description.reader(pets / first["name"]))
    with pytest.raises(TuringError, match="run's own folder"):
        doubtful_labels(turing_jax.load(shutil.copytree(run / "model", tmp_path / "copy")))
