"""The store of decisions, against what people do to the table beside it."""

import contextlib
import hashlib
import sqlite3

import pytest

from tests.helpers import rows_in
from turing_jax import TuringError
from turing_jax.data.discovery.decision_log import DecisionLog, latest_rows, store_of

KEYS = [hashlib.sha256(bytes([n])).hexdigest() for n in range(40)]


def row(n, label):
    return {"path": f"{n}.png", "label": label, "decision": "relabel", "sha256": KEYS[n]}


def decide(log, author="a", **labels):
    changes = {KEYS[int(n[1:])]: label and row(int(n[1:]), label) for n, label in labels.items()}
    with log.current():
        log.change(author, changes)


def labels_in(rows):
    return {each["path"][:-4]: each["label"] for each in rows}


@pytest.fixture
def log(tmp_path):
    with contextlib.closing(DecisionLog(tmp_path / "r.csv")) as log:
        yield log


def test_an_old_copys_edits_are_taken_in_and_it_erases_nothing(log):
    decide(log, n0="cat", n1="cat", n2="cat", n3="cat", n4="cat")
    head, *lines = log.table.read_text().splitlines()
    decide(log, n1="dog", n2=None, n5="owl")
    edited = [lines[0].replace("cat", "fox"), lines[1].replace("cat", "elk"), lines[2], lines[3]]
    log.table.write_text("\n".join([head, *edited]))
    expected = {"0": "fox", "1": "dog", "3": "cat", "5": "owl"}
    before = store_of(log.table).read_bytes(), log.table.read_bytes()
    with pytest.warns(
        UserWarning, match="older than the review's own decisions, which hold: 1.png"
    ):
        assert labels_in(latest_rows(log.table).values()) == expected
    assert before == (store_of(log.table).read_bytes(), log.table.read_bytes())
    with log.current():
        assert log.conflicts == ["1.png"]
    assert labels_in(rows_in(log.table)) == expected


def test_every_change_is_kept_with_its_time_and_what_it_replaced(log):
    decide(log, n0="cat")
    decide(log, "b", n0="dog")
    with contextlib.closing(sqlite3.connect(store_of(log.table))) as store:
        query = "SELECT author, row ->> 'label', replaced ->> 'label', date(time) FROM changes"
        (*first, day), (*second, _) = store.execute(query)
    assert (first, second, len(day)) == (["a", "cat", None], ["b", "dog", "cat"], 10)


def test_a_table_of_the_last_release_opens_whole_and_may_be_saved_again(tmp_path):
    old = "Path;Label;Decision;SHA256;note\r\n" + "".join(
        f"{n}.png;cat;confirm;{KEYS[n]};n{n};;far {n}\r\n" for n in range(3)
    )
    (table := tmp_path / "r.csv").write_text(old, "utf-8-sig")
    with contextlib.closing(DecisionLog(table)) as log:
        decide(log, n0="dog", n7="owl")
        table.write_text(old, "utf-8-sig")
        decide(log, n8="elk")
    assert labels_in(rows_in(table)) == {"0": "dog", "1": "cat", "2": "cat", "7": "owl", "8": "elk"}
    assert all(f",n{n},,far {n}," in table.read_text() for n in range(3))


def test_a_table_that_lost_its_store_is_not_erased_by_its_old_copy(log, tmp_path):
    for n in range(9):
        decide(log, **{f"n{n}": "cat"})
    (copy := tmp_path / "copy.csv").write_text(text := log.table.read_text())
    with contextlib.closing(DecisionLog(copy)) as other:
        decide(other, n0="dog", n9="dog")
        copy.write_text(text)
        assert [*labels_in(latest_rows(copy).values()).values()] == ["dog", *["cat"] * 8, "dog"]


def test_training_asks_about_a_label_that_a_spreadsheet_has_changed(log):
    decide(log, n0="007")
    log.table.write_text(log.table.read_text().replace(",007,", ",7,"))
    with pytest.raises(TuringError, match="says '7' where the review saved '007'"):
        latest_rows(log.table)


def test_two_reviews_may_share_a_table(log):
    with contextlib.closing(DecisionLog(log.table)) as other:
        for n in range(6):
            decide((log, other)[n % 2], "ab"[n % 2], **{f"n{n}": "cat"})
        with other.current():
            assert other.undo("a") == [KEYS[4]]
    assert sorted(labels_in(rows_in(log.table))) == list("01235")


def test_only_an_unbroken_run_from_the_start_counts_as_sampled(log):
    def sampled():
        return {each["sha256"] for each in rows_in(log.table) if each["sampled"] == "true"}

    def label(keys):
        decide(log, **{f"n{KEYS.index(key)}": "cat" for key in keys})

    with log.current():
        order = log.order_the_sample(KEYS[:20])
    assert sorted(order) == sorted(KEYS[:20]) and order not in (KEYS[:20], sorted(order))
    label([*order[:5], *order[6:9], KEYS[39]])
    assert sampled() == set(order[:5])
    label(order[5:6])
    assert sampled() == set(order[:9])
    with log.current():
        longer = log.order_the_sample(KEYS[:35])
    assert longer[:9] == order[:9] and sampled() == set(order[:9])
    lines = log.table.read_text().splitlines(keepends=True)
    log.table.write_text("".join(line for line in lines if order[2] not in line))
    counted = {key for key, each in latest_rows(log.table).items() if each["sampled"] == "True"}
    assert counted == set(order[:2])
