"""Tables of labels, as other tools write them and as people save them again."""

import csv
import io
import json
import random
import shutil

import pytest

import turing_jax
from tests.helpers import TINY, save_digits, tiny
from turing_jax import TuringError
from turing_jax.data.dataset import load_dataset
from turing_jax.data.discovery import tables
from turing_jax.data.discovery.listing import read_listing
from turing_jax.data.discovery.manifest import Hints

ROWS = [f"{name}/{index}.png,{name}" for name in ("café", "bee") for index in range(10)]
CLEAN = "\n".join(["path,label", *ROWS]) + "\n"
INDEXED = "\n".join([",path,label", *(f"{n},{row}" for n, row in enumerate(ROWS[::-1]))])
NOTES = CLEAN.replace("label", "label,notes")


@pytest.fixture
def table(tmp_path):
    return save_digits(tmp_path, {0: "café", 1: "bee"}, each=10) / "labels.csv"


def labels_in(source, layout="auto", **columns):
    splits = read_listing(source, Hints(layout, columns)).splits
    return {entry.name: entry.label for entries in splits.values() for entry in entries}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n").replace("/", "\\"),
        "Labels of March\n\n" + CLEAN.replace("path,label", " File Name , LABEL") + ",\n\n",
        CLEAN.replace(",", "\t").replace("é", "e\u0301"),
        CLEAN.replace("3.png,bee", "3.png,Bee"),
        INDEXED,
    ],
)
def test_a_table_as_it_is_really_saved_gives_the_folders_run(text, table):
    expected = load_dataset(tiny({"data.name": table.parent}))
    table.write_bytes(text.encode())
    found = load_dataset(tiny({"data.name": table}))
    assert found.digest == expected.digest
    assert found.test.names.tolist() == expected.test.names.tolist()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.replace("bee/3.png", "bee/33.png"), "row 15: no files are called 'bee/33.png'"),
        (CLEAN.replace("bee/3.png", "3.png"), "row 15: 2 files are called"),
        (CLEAN.replace("3.png,bee", "3.png,bee,c"), "row 15: it has more cells"),
        (CLEAN.replace(",bee", ",b").replace("3.png,b", "3.png,B"), "'b' and 'B' differ only in"),
        (CLEAN.encode("cp1252"), "not CSV in UTF-8"),
        ("\n".join(ROWS), "needs a header"),
        (NOTES.replace("3.png,bee", '3.png,bee,"torn'), "row 15: a quote"),
        (
            NOTES.replace("3.png,bee", '3.png,bee,"5').replace("7.png,bee", '7.png,bee,3"'),
            "15: a q",
        ),
        (NOTES.replace("3.png,bee", "3.png,bee," + "x" * 200_000), "row 15: .* limit of 100,000"),
        *[
            (CLEAN.replace("3.png,bee", f"3.png,{both}"), "row 15: .* several labels")
            for both in ("bee|wasp", "bee café", '"bee, café"', '"{""choices"": [""a"", ""b""]}"')
        ],
        (CLEAN.replace("path,label", "filenames,cats"), "'filenames', 'cats'; set data.label_col"),
        ("file,kind,a,b\nbee/0.png,x,0,0\nbee/1.png,y,0,1", "'kind', 'a', 'b'; set data.label_"),
        ("file,a,b\nbee/0.png,1,0\nbee/1.png,1,1", "row 3: it has a 1 under a, b"),
        ("a,b,label\nbee/0.png,café/0.png,x", "'a' and 'b' all name files; .* data.path_column"),
    ],
    ids=lambda value: "" if len(value) > 60 else None,
)
def test_a_fault_is_named_by_its_row(content, words, table):
    table.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(TuringError, match=words):
        labels_in(table)


def test_splits_groups_and_bare_names(table):
    (table.parent / "bee/0.png").rename(table.parent / "bee/only.png")
    table.write_text("id,class,Split,group\nonly,x,Training,p1\nbee/1.png,y,valid,\n")
    found = {role: each[0][1:4] for role, each in read_listing(table, Hints()).splits.items()}
    assert found == {"train": ("bee/only.png", "x", "p1"), "val": ("bee/1.png", "y", "")}


def test_settings_name_the_columns_and_a_model_remembers_them(tmp_path):
    for split, name in {"train": "a.csv", "test": "b.csv"}.items():
        save_digits(tmp_path / split, {0: "x", 1: "y"}, split, each=30)
        rows = [f"{split}/{c}/{i}.png,{split}/x/0.png,{c},no" for c in "xy" for i in range(30)]
        (tmp_path / name).write_text("\n".join(["left,right,diagnosis,label", *rows]))
    settings = TINY | {"data.ood": "", "data.path_column": "Left", "data.label_column": "diagnosis"}
    model = turing_jax.fit(tmp_path / "a.csv", settings=settings | {"train.epochs": 20})
    assert model.class_names == ["x", "y"] and model.evaluate(tmp_path / "b.csv")["accuracy"] > 0.9
    with pytest.raises(TuringError, match="no column 'stage'; its columns are 'left', 'right'"):
        labels_in(tmp_path / "a.csv", path="left", label="stage")


def test_a_missing_file_is_never_taken_for_its_namesake(table):
    (table.parent / "bee/3.png").unlink()
    for start in ("", "/home/me/set/", "D:\\set\\"):
        table.write_text(CLEAN.replace("\nbee", f"\n{start}bee"))
        with pytest.raises(TuringError, match="row 15: no files are called"):
            labels_in(table)


def test_blank_labels_are_counted_and_a_split_without_any_is_unlabelled(table):
    rows = [f"{row},train" for row in ROWS[:14]] + [f"bee/{i}.png,,train" for i in (4, 5)]
    table.write_text("\n".join(["path,label,split", *rows, "bee/6.png,,test", "bee/7.png,NA,val"]))
    with pytest.warns(UserWarning, match="2 pictures have no label, .*: bee/4.png, bee/5.png"):
        splits = read_listing(table, Hints()).splits
    assert [len(splits["train"]), splits["test"][0].label, splits["val"][0].label] == [
        14,
        None,
        None,
    ]


def test_a_table_past_a_limit_is_refused_without_reading_it_all(table, monkeypatch):
    table.write_text("path,label\n" + "".join(f"gone{n}.png,a\n" for n in range(5000)))
    real, tried = tables._entry, []
    monkeypatch.setattr(tables, "_entry", lambda *row: tried.append(1) or real(*row))
    with pytest.raises(TuringError, match="row 2: no files .* 100 or more other rows"):
        labels_in(table)
    assert len(tried) == 101
    monkeypatch.setattr(tables, "MOST_ROWS", 4000)
    with pytest.raises(TuringError, match="more than the limit of 4,000 rows"):
        labels_in(table)


KINDS = ("cat", "dog", "red fox")
TRUTH = {f"img/{n}.png": KINDS[n * 7 % 11 % 3] for n in range(30)}
# Each gives a row's cells by heading, from its number in the table, the file's, and its label.
LAYOUTS = {
    "ours": lambda _, n, label: {"path": f"img/{n}.png", "label": label},
    "numbered": lambda row, n, label: {"id": row, "img_path": f"img/{n}.png", "label": label},
    "pandas": lambda row, n, label: {"": row, "image_id": n, "class": label},
    "one folder down": lambda _, n, label: {"filename": f"{n}.png", "category": label},
    "windows": lambda _, n, label: {"file": f"D:\\scans\\img\\{n}.png", "label": label},
    "uploaded": lambda row, n, label: {
        **{"annotation_id": row, "annotator": 1, "choice": label, "id": row + 1},
        **{"image": f"/data/upload/3/0a1b2c{n:02}-{n}.png", "lead_time": "2,5"},
    },
    "local files": lambda _, n, label: {
        "choice": label,
        "x": f"/data/local-files/?d=img%2F{n}.png",
    },
    "roboflow": lambda _, n, label: {"filename": f"{n}.png"} | {k: int(k == label) for k in KINDS},
    "isic": lambda _, n, label: {"image": n} | {k: float(k == label) for k in (*KINDS, "UNK")},
}


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    return save_digits(tmp_path_factory.mktemp("numbered"), {0: "img"}, each=30)


def saved_again(records, rng):
    header = [rng.choice([str, str.upper, str.title, " {} ".format])(h) for h in records[0]]
    rows = [[str(cell) for cell in record.values()] for record in records]
    for row in rng.sample(rows, 3):
        row[:] = [rng.choice([str.upper, "{} ".format])(cell) for cell in row]
    for _ in range(rng.randrange(3)):
        rows.insert(rng.randrange(len(rows)), rng.choice([[], [""] * len(header)]))
    title = rng.choice([[], [["Labels", "March"], []], [["Image labels; final, v2"]], [["sep=;"]]])
    separator, shift = rng.choice(",;\t|"), [""] * rng.randrange(2)
    options = {"lineterminator": rng.choice(["\n", "\r\n", "\r"]), "quoting": rng.randrange(2)}
    writer = csv.writer(file := io.StringIO(), delimiter=separator, **options)
    writer.writerows(shift + row + shift for row in (*title, header, *rows))
    return rng.choice(["", "\ufeff"]) + file.getvalue()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_however_it_is_saved_gives_each_picture_its_label(layout, numbered):
    for seed in range(40):
        rng = random.Random(seed)
        order = enumerate(rng.sample(range(30), 30))
        records = [LAYOUTS[layout](row, n, TRUTH[f"img/{n}.png"]) for row, n in order]
        (numbered / "t.csv").write_bytes(saved_again(records, rng).encode())
        found = labels_in(numbered / "t.csv")
        assert {name: label.lower() for name, label in found.items()} == TRUTH, seed
        assert len(set(found.values())) == 3


def test_whole_numbers_are_one_class_however_they_are_written(numbered):
    cells = [f"{n};{n % 3}{['', '.0', ',0'][n // 10]}" for n in range(30)]
    for rows in (cells, cells[10:20]):
        (numbered / "t.csv").write_text("\n".join(["id;label", *rows]))
        assert set(labels_in(numbered / "t.csv").values()) == {"0", "1", "2"}


@pytest.mark.parametrize("name", ["labels.csv", "train/metadata.csv", "train/metadata.jsonl"])
def test_a_folders_table_labels_its_pictures(name, numbered, tmp_path):
    folder = shutil.copytree(numbered / "img", (tmp_path / name).parent, dirs_exist_ok=True)
    rows = [{"file_name": path[4:], "label": label} for path, label in TRUTH.items()]
    lines = ["file_name,label", *(",".join(row.values()) for row in rows)]
    (tmp_path / name).write_text("\n".join(map(json.dumps, rows) if "json" in name else lines))
    (folder / "sample_submission.csv").write_text("id,label\n0.png,nothing")
    (folder / "out.csv").write_text("path,prediction,p_value\n0.png,good,0.5")
    (folder / "test.csv").write_text("image,age\n0.png,50")
    assert sorted(labels_in(tmp_path).items()) == sorted(
        (str((folder / path[4:]).relative_to(tmp_path)), label) for path, label in TRUTH.items()
    )
    (tmp_path / name).unlink()
    with pytest.raises(TuringError, match="'image', 'age'; set data.label_column"):
        labels_in(tmp_path)
    assert len(set(labels_in(tmp_path, "classes").values())) == 1


def test_a_table_that_mixes_the_class_folders_is_not_passed_over(table):
    table.write_text(CLEAN.replace(",bee", ",0").replace(",café", ",1"))
    assert set(labels_in(table.parent).values()) == {"bee", "café"}
    table.write_text(CLEAN.replace("3.png,bee", "3.png,café"))
    with pytest.raises(TuringError, match="labels bee/3.png otherwise than its folder"):
        labels_in(table.parent)
