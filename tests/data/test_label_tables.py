import pytest

from tests.helpers import save_digits, tiny
from turing_jax import TuringError
from turing_jax.data.dataset import load_dataset
from turing_jax.data.label_tables import read_table

ROWS = [f"{name}/{index}.png,{name}" for name in ("café", "b") for index in range(10)]
CLEAN = "\n".join(["path,label", *ROWS]) + "\n"
INDEXED = "\n".join([",path,label", *(f"{n},{row}" for n, row in enumerate(ROWS[::-1]))])


@pytest.fixture
def table(tmp_path):
    return save_digits(tmp_path, {0: "café", 1: "b"}, each=10) / "labels.csv"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n").replace("/", "\\"),
        "Labels of March\n\n" + CLEAN.replace("path,label", " File Name , LABEL") + ",\n\n",
        CLEAN.replace(",", "\t").replace("é", "e\u0301"),
        INDEXED,
    ],
)
def test_a_table_as_it_is_really_saved_gives_the_folders_run(text, table):
    table.write_bytes(text.encode())
    found, expected = (load_dataset(tiny({"data.name": each})) for each in (table, table.parent))
    assert found.digest == expected.digest
    assert found.test.names.tolist() == expected.test.names.tolist()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.replace("b/3.png,b", "b/3.png,").encode(), "row 15: b/3.png has no label"),
        (CLEAN.replace("b/3.png", "b/33.png").encode(), "row 15: no files are called 'b/33.png'"),
        (CLEAN.replace("b/3.png", "3.png").encode(), "row 15: 2 files are called"),
        (CLEAN.replace("3.png,b", "3.png,B").encode(), "row 15: the label 'B' is spelt 'b'"),
        (CLEAN.replace("3.png,b", "3.png,b,c").encode(), "row 15: it has more cells"),
        (CLEAN.encode("cp1252"), "not CSV in UTF-8"),
        ("\n".join(ROWS).encode(), "needs a header"),
    ],
)
def test_a_fault_is_named_by_its_row(content, words, table):
    table.write_bytes(content)
    with pytest.raises(TuringError, match=words):
        read_table(table)


def test_splits_groups_and_bare_names(table):
    (table.parent / "b/0.png").rename(table.parent / "b/only.png")
    table.write_text("id,class,Split,group\nonly,x,Training,p1\nb/1.png,y,valid,\n")
    found = {role: entries[0][1:] for role, entries in read_table(table).splits.items()}
    assert found == {"train": ("b/only.png", "x", "p1"), "val": ("b/1.png", "y", "")}
