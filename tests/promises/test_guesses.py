"""Facts may remove data, and guesses may not. Where two readings differ, the command asks."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

import turing_jax
from tests.helpers import blobs, noise, rows_in, save_pictures, scenes, tiny
from turing_jax import TuringError, experiment, fit_features
from turing_jax.commands import train as train_command
from turing_jax.config import load_config, override
from turing_jax.data.dataset import load_dataset
from turing_jax.report.summary import summary

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train_command, "tune", lambda **_: None)


@pytest.fixture(scope="module")
def train(small_vit):
    def train(pictures, **settings):
        settings = {f"data.{name}": value for name, value in settings.items()}
        settings |= {"data.name": save_pictures(Path("data"), pictures), "data.image_size": 42}
        return experiment.run(override(load_config("photos"), small_vit | settings), "run")

    return train


def read(pictures, recipe="photos", **settings):
    settings = {f"data.{name}": value for name, value in settings.items()}
    config = tiny() if recipe == "network" else load_config(recipe)
    return load_dataset(
        override(config, settings | {"data.name": save_pictures(Path("d"), pictures)})
    )


def marked(picture, colour, box=(8, 8, 20, 20)):
    picture = picture.copy()
    picture.paste(colour, box)
    return picture


def varied(picture, seed, levels=24):
    """Another picture of the same subject."""
    changes = np.asarray(scenes(1, seed, picture.size)[0], float) - 104
    return Image.fromarray(np.uint8(np.asarray(picture) + changes * levels / 64))


def bottle(seed):
    """Under a fixed camera: the same rings, and faint marks of its own."""
    radius = np.hypot(*(np.indices((192, 192)) - 96))
    rings = 120 + 90 * np.cos(radius / 7) * (radius < 90) + np.linspace(-20, 20, 192)
    specks = Image.fromarray(noise(1, (64, 64), seed)[0]).resize(
        (192, 192), Image.Resampling.BICUBIC
    )
    return Image.fromarray(np.uint8(rings + (np.asarray(specks) - 128.0) / 12))


def document(seed):
    picture, rng = Image.new("L", (64, 48), 255), np.random.default_rng(seed)
    for left, top, width in rng.integers(0, 40, (12, 3)).tolist():
        ImageDraw.Draw(picture).line([left, top, left + width, top], 0, 2)
    return picture


def test_classes_that_differ_only_in_a_lamps_colour_all_train(train):
    lamps = {"red": (200, 0, 0), "green": (0, 200, 0)}
    pictures = {
        f"{k}/{n}.png": marked(p, lamps[k]) for k in lamps for n, p in enumerate(scenes(20))
    }
    figures = train(pictures | {f"other/{n}.png": p for n, p in enumerate(scenes(20, 1))})
    assert figures["train"]["images"] == figures["images"]["test"] == 60
    assert all(each["recall"] > 0.5 for each in figures["classes"].values())


@pytest.mark.parametrize("layout", ["auto", "classes"])
@pytest.mark.parametrize(
    "names", ["invoices product_images shipping_labels", "images labels", "ground_truth masks fake"]
)
def test_a_class_is_not_taken_for_masks_by_its_name(names, layout):
    classes = enumerate(names.split())
    pictures = {f"{name}/{n}.png": document(9 * at + n) for at, name in classes for n in range(6)}
    pictures[f"{names.split()[0]}/0_label.png"] = document(99)
    assert set(read(pictures, layout=layout).train.names) == pictures.keys()


def in_subfolders(alike):
    subjects = scenes(20)
    names = [(f"{'ab'[n % 2]}/s{n % 20}/{n}.png", subjects[n % 20]) for n in range(100)]
    others = scenes(100, 1)
    return {name: varied(p, 9 + n) if alike else others[n] for n, (name, p) in enumerate(names)}


def test_subfolders_of_like_pictures_are_asked_about_and_each_answer_is_taken(small_vit):
    save_pictures(Path("data"), in_subfolders(alike=True))
    line = ["data", "run", *(f"--config.{name}={value}" for name, value in small_vit.items())]
    with pytest.raises(TuringError, match="new subfolders, as patients do.*as kinds do") as asked:
        train_command.main(line)
    answers = re.findall(r"--config\.data\.groups=(?:\w+|'\.\*')", str(asked.value))
    for answer, groups in zip(answers, (20, 100), strict=True):
        train_command.main([*line, *shlex.split(answer)])
        assert turing_jax.load("run").scorer.verdict.calibration_size == groups


def test_subfolders_that_make_no_difference_are_not_asked_about(train):
    assert train(in_subfolders(alike=False))["groups"] == 20


def test_a_network_asks_before_it_trains():
    with pytest.raises(TuringError, match="as kinds do"):
        read(in_subfolders(alike=False), "network")
    assert len(set(read({}, "network", groups="subfolders").test.groups)) == 4


def test_a_classifier_learns_a_rare_look():
    (x, labels), rng = blobs(200, 1, (0, 1)), np.random.default_rng(5)
    look = 1.3 * rng.normal(size=48) + 0.5 * rng.normal(size=(108, 48))
    found = fit_features(np.r_[x, look[:8]], np.r_[labels, [1] * 8]).predict(look[8:])
    assert (found.prediction == 1).all() and found.flagged.mean() < 0.1


def test_only_identical_content_leaves_a_set_of_defects(train):
    good = {f"{n}.png": p for n, p in enumerate(scenes(40))}
    scratched = {name: marked(p, "white", (5, 5, 6, 15)) for name, p in list(good.items())[:20]}
    scratched["same.png"] = good["39.png"]
    figures = train(
        {f"train/good/{name}": p for name, p in good.items()}
        | {f"test/good/{n}.png": p for n, p in enumerate(scenes(5, 1))}
        | {f"test/scratch/{name}": p for name, p in scratched.items()},
        ood=save_pictures(Path("strays"), scratched),
    )
    for each in (figures, turing_jax.load("run").evaluate("data/test", ood="strays")):
        assert each["images"] == {"test": 5, "unseen_classes": 20, "strays": 20}


@pytest.mark.parametrize("crops", [[0] * 32 + [24] * 8, [0, 8, 16, 24, 32] * 4])
def test_distinct_parts_that_are_cropped_alike_are_distinct(crops):
    parts = [bottle(n).crop((0, cut, 192, 192 - cut)) for n, cut in enumerate(crops)]
    pictures = {f"train/good/{n}.png": each for n, each in enumerate(parts)}
    pictures["test/good/new.png"] = bottle(99).crop((0, 24, 192, 168))
    dataset = read(pictures)
    assert len(set(dataset.train.groups)) == len(crops) and not dataset.exclusions


def test_copies_that_share_a_size_of_their_own_are_still_copies():
    changes = [
        lambda p: p,
        ImageOps.mirror,
        lambda p: p.rotate(10, Image.Resampling.BICUBIC),
        lambda p: ImageEnhance.Brightness(p).enhance(1.2),
    ]
    originals = [scenes(1, n, (120 + n, 96))[0] for n in range(20)]
    pictures = {
        f"{n}-{k}.png": c(p) for n, p in enumerate(originals) for k, c in enumerate(changes)
    }
    assert len(set(read(pictures).train.groups)) == 20


def test_strips_of_cloth_are_distinct():
    rng, (down, across) = np.random.default_rng(0), np.indices((56, 896))
    twills = (np.sin((across + down + rng.integers(16)) * np.pi / 8) for _ in range(80))
    strips = (Image.fromarray(np.uint8(rng.normal(128 + 20 * each, 4))) for each in twills)
    assert not read({f"{n}.png": strip for n, strip in enumerate(strips)}).exclusions


def test_a_rare_class_has_its_own_threshold_with_no_cliff_and_no_other_score():
    (x, labels), rare, (fresh, _) = blobs(480, 0, (1, 2)), blobs(19, 9, (0,))[0], blobs(900, 99)
    strays, shares = (
        blobs(600, 98, (0,))[0] + np.random.default_rng(7).normal(0, 0.9, (600, 48)),
        [],
    )
    for count in (18, 19):
        model = fit_features(np.r_[x, rare[:count]], np.r_[labels, [0] * count])
        shares.append(model.predict(strays).flagged.mean())
    assert abs(shares[0] - shares[1]) < 0.1 and 0.1 < shares[1] < 0.9
    found = model.predict(fresh)
    gates = model.scorer.verdict.state["gates"]
    plain = found.evidence[:, 1] + np.logaddexp(0, 3 * (found.evidence[:, 0] - gates[0]))
    np.testing.assert_allclose(found.uncertainty, plain, atol=1e-4)
    assert "0: flagged by a higher threshold" in summary(model.evaluate(*blobs(90, 97)))


def patients(numbers, seed):
    names = [f"{'ab'[n % 2]}/Patient{n}-{view}.png" for n in numbers for view in range(2)]
    return dict(zip(names, scenes(len(names), seed), strict=True))


def test_a_training_patients_other_pictures_are_left_out_unless_groups_recur(train):
    train(patients(range(20), 0), groups=r"(?i)(patient\d+)")
    assert b"atient1" not in b"".join(path.read_bytes() for path in Path("run/model").iterdir())
    model = turing_jax.load("run")
    mixed = {name.lower(): p for name, p in patients(range(16, 26), 1).items()}
    figures = model.evaluate(save_pictures(Path("mixed"), mixed))
    assert figures["images"]["test"] == 12 and figures["set_aside"] == {"test": {"same group": 8}}
    assert model.calibrate("mixed").scorer.verdict.calibration_size == 6
    with pytest.raises(TuringError, match="same groups.*--recurring-groups"):
        model.evaluate(save_pictures(Path("old"), patients(range(8), 2)))
    assert model.evaluate("old", recurring_groups=True)["images"]["test"] == 16


def test_pictures_with_the_names_of_training_pictures_are_new_where_no_groups_are_named(train):
    train(patients(range(10), 0), groups=".*")
    again = save_pictures(Path("again"), patients(range(10), 1))
    assert turing_jax.load("run").evaluate(again)["images"]["test"] == 20


def test_one_subfolder_of_the_test_split_is_known_as_a_training_group(train):
    names = [f"train/{pet}/p{n}/0.png" for pet in ("cat", "dog") for n in range(1, 21)]
    names += ["test/cat/p7/0.png", "test/dog/p7/0.png"]
    pictures = dict(zip([*names, "test/dog/p30/0.png"], scenes(43), strict=True))
    with pytest.raises(TuringError, match=r"every test image shares a group.*groups='\.\*'"):
        read({name: pictures[name] for name in names})
    assert len(read({}, groups=".*").test) == 2
    assert train(pictures)["set_aside"] == {"test": {"same group": 2}}
    assert turing_jax.load("run").evaluate("data")["set_aside"] == {"test": {"same group": 2}}


def test_a_groups_spellings_are_one_group():
    x, labels = blobs(40, 1)
    names = [[f"felix{n // 4}", f" Felix{n // 4}"][n % 2] for n in range(40)]
    assert fit_features(x, labels, groups=names).scorer.verdict.calibration_size == 10


def test_a_picture_saved_under_two_labels_is_listed_as_a_doubt(train):
    tints = {"red": [1.3, 1, 0.7], "blue": [0.7, 1, 1.3]}
    pictures = {
        f"{name}/{n}.png": Image.fromarray(np.uint8(np.asarray(p) * tints[name]))
        for seed, name in enumerate(tints)
        for n, p in enumerate(scenes(20, seed))
    }
    train(pictures | {"blue/saved.jpg": pictures["red/0.png"]})
    assert [row["path"] for row in rows_in(Path("run/doubtful_labels.csv"))] == ["blue/saved.jpg"]


FOLDERS = "cat labels masks images test_tube ground_truth seg_labels data ok no_mask 7 gt".split()


def tidy_set(rng):
    """Distinct, rightly labelled pictures, by their paths."""
    classes = rng.choice(FOLDERS, rng.integers(2, 5), replace=False)
    splits = [[""], ["train/"] * 3 + ["test/"]][rng.integers(2)]
    style, cuts, pictures = rng.integers(4), [0, 16, 32][: rng.integers(1, 4)], {}
    subfolders = rng.choice([0, 3, 12])
    for label, name in enumerate(classes):
        for n in range(rng.integers(12, 25)):
            seed, colour = 100 * label + n, tuple(np.roll([200, 0, 0, 90], label)[:3].tolist())
            picture = [
                lambda s: scenes(1, s, (128, 96))[0],
                bottle,
                lambda s: document(s).resize((128, 96)),
                lambda s, c=colour: marked(scenes(1, s % 100, (128, 96))[0], c, (9, 40, 30, 60)),
            ][style](seed)
            cut, split = rng.choice(cuts), splits[n % len(splits)]
            below = f"{split[:2]}{n % subfolders}-{label}/" if subfolders else ""
            box = (0, cut, picture.width, picture.height - cut)
            pictures[f"{split}{name}/{below}{n}.png"] = picture.crop(box)
    return pictures


@pytest.mark.parametrize("seed", range(24))
def test_every_picture_of_a_tidy_set_trains_or_is_tested(seed):
    rng = np.random.default_rng(seed)
    pictures, recipe = tidy_set(rng), ["photos", "network"][seed % 2]
    try:
        dataset = read(pictures, recipe, image_size=112)
    except TuringError as question:
        assert re.search(r"data\.(layout|groups)=", str(question))
        return
    used = dataset.train + dataset.holdout + dataset.test
    assert sorted(used.names) == sorted(pictures)
    for name, label in zip(used.names, used.labels, strict=True):
        assert str(dataset.class_names[label]) in name.split("/")


@pytest.mark.parametrize("seed", range(4))
def test_and_a_whole_run_fits_or_tests_them_all(seed, train):
    pictures = tidy_set(np.random.default_rng(100 + seed))
    figures = train(pictures, groups=".*", layout="auto")
    tested = 0 if figures["left_out"] else figures["images"]["test"]
    assert figures["train"]["images"] + tested == len(pictures)
