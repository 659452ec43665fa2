"""Training from several sources."""

import hashlib
import shutil

import numpy as np
import pytest
from PIL import Image

import turing_jax
from tests.helpers import blobs, rows_in, save_digits, save_pictures, scenes
from turing_jax import TuringError
from turing_jax.commands import train
from turing_jax.config import load_config, override
from turing_jax.data.dataset import load_dataset
from turing_jax.data.readers import Vectors
from turing_jax.data.samples import Images, Samples, Source
from turing_jax.experiment.stages import WITHOUT_A_BACKBONE
from turing_jax.heads.scorer import Description
from turing_jax.kinds import build_scorer
from turing_jax.runtime.spreadsheets import as_csv

PICTURES = scenes(90)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(folder, names, first=0):
    return save_pictures(folder, dict(zip(names, PICTURES[first:], strict=False)))


@pytest.fixture
def pets(tmp_path):
    return saved(
        tmp_path / "pets", [f"{name}/{at}.png" for name in ("cat", "dog") for at in range(10)]
    )


def review(table, labels):
    """None discards."""
    rows = [["path", "label", "decision", "sha256"]]
    for path, label in labels.items():
        checksum = hashlib.sha256((table.parent / path).read_bytes()).hexdigest()
        rows.append([path, label or "", "relabel" if label else "discard", checksum])
    table.write_text(as_csv(rows))


def read(source, added, recipe="photos", **settings):
    settings = {"data.name": source, "data.add": added, "data.image_size": 28} | settings
    return load_dataset(override(load_config(recipe), settings))


def labels_in(dataset, part="train"):
    samples = getattr(dataset, part)
    return dict(zip(samples.names, np.array(dataset.class_names)[samples.labels], strict=True))


def test_a_later_label_wins_and_a_discarded_picture_is_left_out(pets, tmp_path):
    saved(tmp_path / "a, b", ["Dog/new.png", "fox/0.png", "fox/1.png"], 30)
    Image.open(pets / "cat/0.png").save(tmp_path / "a, b/fox/again.bmp")
    shutil.copy(pets / "dog/0.png", tmp_path / "sent.png")
    changes = {"a, b/fox/0.png": "-1", "a, b/fox/1.png": None, "sent.png": None}
    review(tmp_path / "r.csv", changes | {"pets/cat/1.png": "DOG"})
    (tmp_path / "a, b/fox/0.png").rename(tmp_path / "moved.png")
    dataset = read("pets", '"a, b",r.csv')
    expected = {f"{name}/{at}.png": name for name in ("cat", "dog") for at in range(10)}
    expected |= {"cat/0.png": "fox", "cat/1.png": "dog", "../a, b/Dog/new.png": "dog"}
    del expected["dog/0.png"]
    assert labels_in(dataset) == expected | {"../moved.png": "-1"}
    assert dataset.train.names[dataset.train.train_only].tolist() == ["../a, b/Dog/new.png"]
    assert [dataset.class_names[each] for each in dataset.new_classes] == ["-1"]
    assert dataset.exclusions.counts() == {"training": {"discarded": 2}}
    assert labels_in(read("pets", 'r.csv,"a, b"'))["../a, b/fox/1.png"] == "fox"


def test_a_test_picture_stays_one_and_added_pictures_only_train(tmp_path):
    names = [f"{name}/{at}.png" for name in ("cat", "dog") for at in range(15)]
    saved(tmp_path / "pets/train", names)
    saved(tmp_path / "pets/test", names[13:17], 30)
    saved(tmp_path / "more", names, 40)
    review(tmp_path / "r.csv", {"pets/test/cat/13.png": "dog"})
    dataset = read("pets", "more,r.csv", "folder")
    assert labels_in(dataset, "test")["test/cat/13.png"] == "dog" and len(dataset.test) == 4
    assert dataset.train.train_only.sum() == 30
    assert set(dataset.holdout.names) == set(read("pets", "", "folder").holdout.names)


def test_groups_of_subfolders_survive_new_labels_and_new_folders(tmp_path):
    names = [f"{'cd'[at % 2]}/pet{at}/{view}.png" for at in range(20) for view in (0, 1)]
    saved(tmp_path / "pets", names)
    saved(tmp_path / "more", ["c/pet0/2.png", "d/other/0.png"], 50)
    saved(tmp_path, ["x.png", "y.png"], 60)
    review(tmp_path / "r.csv", {"pets/c/pet2/0.png": "d", "x.png": "c", "y.png": "c"})
    samples = read("pets", "more,r.csv").train
    group = dict(zip(samples.names, samples.groups, strict=True))
    assert group["c/pet2/0.png"] == group["c/pet2/1.png"] and len(set(group.values())) == 23
    assert group["c/pet0/0.png"] == group["../more/c/pet0/2.png"]
    assert len(set(read("pets", "r.csv", **{"data.groups": r"pet\d+"}).train.groups)) == 22


def test_inspection_learns_what_was_reviewed_as_ok_and_the_rest_as_defects(tmp_path):
    saved(tmp_path / "line", [f"{at}.png" for at in range(6)])
    saved(tmp_path, ["a.png", "b.png"], 10)
    review(tmp_path / "r.csv", {"a.png": "ok", "b.png": "defective", "line/0.png": "crack"})
    dataset = read("line", "r.csv", "inspect")
    assert labels_in(dataset) == dict.fromkeys([f"{n}.png" for n in (*"12345", "../a")], "line")
    assert set(dataset.defects.names) == {"0.png", "../b.png"} and not dataset.exclusions


def test_an_added_flat_folder_must_say_whether_its_parts_are_good(tmp_path):
    saved(
        tmp_path,
        [*(f"line/{at}.png" for at in range(6)), "k/defective/0.png", "ok/0.png", "new/0.png"],
    )
    for added, good, defective in (("k/defective", 6, 1), ("k", 6, 1), ("ok", 7, 0)):
        dataset = read("line", added, "inspect")
        assert (len(dataset.train), len(dataset.defects)) == (good, defective)
    with pytest.raises(TuringError, match="good or defective"):
        read("line", "new", "inspect")


def test_what_cannot_be_added_is_named(pets, tmp_path):
    saved(tmp_path, ["inbox/a.png", "dog/a.png"], 30)
    assert labels_in(read("pets", "dog"))["../dog/a.png"] == "dog"
    with pytest.warns(UserWarning, match="1 added image is not trained on"):
        read("pets", "dog", **{"data.classes": "cat"})
    review(tmp_path / "r.csv", {"inbox/a.png": "cat"})
    PICTURES[50].save(tmp_path / "inbox/a.png")
    with pytest.warns(UserWarning, match="gone or have changed.*inbox/a.png"):
        assert len(read("pets", "r.csv").train) == 20
    for source, added, words in [
        ("pets", "inbox", "have no labels"),
        ("pets", "nowhere", "nowhere is neither"),
        ("digits", "dog", "first source"),
    ]:
        with pytest.raises(TuringError, match=words):
            read(source, added)


def test_doubtful_additions_leave_the_false_alarm_rate_as_stated():
    config = override(load_config("photos"), WITHOUT_A_BACKBONE | {"data.name": "features"})
    (x, labels), (fresh, _) = blobs(3400, 1), blobs(4000, 2)
    centres = np.array([x[labels == each].mean(0) for each in range(3)])
    farthest = 400 + np.argsort(np.linalg.norm(x - centres[labels], axis=1)[400:])[-150:]
    rows, shares = np.r_[:400, farthest], []
    for train_only in (rows >= 400, rows < 0):
        samples = Samples(Images(np.float32(x[rows])), labels[rows], train_only=train_only)
        dataset = load_dataset(config, Source({"train": samples}.get, reader=Vectors((48,))))
        scorer = build_scorer(description := Description(config, [0, 1, 2], dataset.reader))
        scorer.fit(dataset, config, scorer.encoder.for_samples(32))
        model = turing_jax.Model(description, scorer, dataset.seen, batch_size=500)
        shares.append(model.predict(fresh).flagged.mean())
    assert 0.03 < shares[0] < 0.07 and shares[1] < 0.02


@pytest.mark.slow
def test_a_new_class_proves_no_error_rate_until_it_is_calibrated(small_vit, tmp_path, monkeypatch):
    monkeypatch.setattr(train, "tune", lambda **_: None)
    names = {0: "cat", 1: "dog", 4: "fox"}
    save_digits(tmp_path / "pets", {0: "cat", 1: "dog"})
    save_digits(tmp_path / "a, b", {4: "fox"}, each=20)
    fair = save_digits(tmp_path / "fair", names, "test")
    Image.new("L", (8, 8), 255).save(tmp_path / "odd.png")
    review(tmp_path / "r.csv", {"odd.png": "cat"})
    small = [f"--config.{name}={value}" for name, value in small_vit.items()]
    train.main(["pets", "run", "--add=a, b", "--add=r.csv", *small])
    model = turing_jax.load("run")
    assert model.scorer.verdict.calibration_size == 100 and not rows_in(
        tmp_path / "run/set_aside.csv"
    )
    assert "a, b" not in (tmp_path / "run/model/model.json").read_text()
    with pytest.warns(UserWarning, match="no fair sample"):
        found = model.predict(fair, error_rate=0.1, coverage=0.9)
    assert set(found.decision) == {"review"} and found.candidates[:, 2].all()
    found = model.calibrate(fair).predict(fair, error_rate=0.1, coverage=0.9)
    assert (found.decision == "accept").mean() > 0.7 and found.candidates[:, 2].mean() < 0.5
