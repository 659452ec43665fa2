"""What goes wrong in a day of labelling, each in a real browser."""

import contextlib
import io
import re
from urllib.parse import urljoin

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import turing_jax
from tests.helpers import ROOT, arrays_in, digits, noise, rows_in, save_digits
from tests.review.pages import name_them, names, opened, saved, settled
from tests.running import asked, encoded, reviewing, until
from turing_jax.data.discovery import decision_log
from turing_jax.data.discovery.listing import read_listing
from turing_jax.data.discovery.manifest import Hints
from turing_jax.metrics import interval
from turing_jax.review.queue import doubtful_labels
from turing_jax.runtime.listening import Access

pytestmark = pytest.mark.slow


@pytest.fixture
def client(model, hundred):
    with reviewing(model, *hundred) as client:
        yield client


@pytest.fixture
def page(browser, client):
    with opened(browser, client) as page:
        yield page


@pytest.fixture
def table(hundred):
    return hundred[1]


def shown(page):
    return names(page, ".shown")[0]


def typed(page, keys):
    page.keyboard.type(keys)
    return settled(page)


@pytest.mark.parametrize("heard", [False, True])
def test_a_second_person_neither_overwrites_nor_undoes_the_first(
    browser, client, page, table, heard
):
    with opened(browser, client) as second:
        first = shown(page)
        typed(page, "1")
        if heard:
            expect(second.locator("#decision")).to_have_text("Someone else decided: 0.")
        typed(second, "2")
        expect(second.locator("#failure")).to_contain_text(f"{first} is now 0")
        assert saved(table) == {first: "0"} and shown(second) == first
        assert saved(table) == {first: "0"} and typed(second, "u") and saved(table) == {first: "0"}
        typed(second, "2")
        typed(page, "u")
        expect(page.locator("#failure")).to_contain_text("someone else has changed 1")
        assert saved(table) == {first: "1"}
        second.reload()
        typed(settled(second), "u")
        assert saved(table) == {first: "0"}


def test_a_spreadsheets_save_loses_neither_decisions_nor_notes_nor_names(page, table):
    name_them(page, "007")
    name_them(page, "3/4")
    head, *lines = table.read_text().splitlines()
    typed(page, "1" * 10)
    before = saved(table)
    lines = [
        f"{line},,my note".replace(",007,", ",7,").replace(",3/4,", ",04-Mar,") for line in lines
    ]
    table.write_text("\r\n".join([f"{head},,", *lines]))
    expect(page.locator("#notices p")).to_have_count(2)
    assert saved(table) == before and len(before) == 12
    page.get_by_text("Keep 007").click()
    page.get_by_text("Rename to 04-Mar").click()
    expect(page.locator("#notices p")).to_have_count(0)
    assert list(saved(table).values())[:2] == ["007", "04-Mar"]
    assert table.read_text().count("my note") == 2


def test_enter_keeps_a_decision_and_the_panel_shows_it(page, table):
    name_them(page, "fox")
    typed(page, "x0")
    before = table.read_text()
    page.select_option("#show", "decided")
    expect(page.locator("#decision")).to_have_text("Decided: fox.")
    page.keyboard.press("Enter")
    typed(page, "a\n")
    assert table.read_text() == before
    assert [row["decision"] for row in rows_in(table)] == ["relabel", "discard", "other"]


def test_a_double_click_or_tap_labels_one_picture_and_says_so(browser, client, page, table):
    first = shown(page)
    page.locator("#classes button").nth(2).dblclick(delay=60)
    expect(settled(page).locator("#last")).to_have_text(f"Last: {first} → 2")
    with opened(browser, client, 390, has_touch=True) as phone:
        phone.evaluate(
            """() => [0, 1].forEach(() => document.querySelector("#classes button")
                .dispatchEvent(new PointerEvent("click", {pointerType: "touch", detail: 1})))"""
        )
        settled(phone)
    assert list(saved(table).values()) == ["2", "0"]


def test_keys_in_a_filters_list_change_only_the_filter(page, table):
    for name in ("#show", "#class", "#sort"):
        page.focus(name)
        before = page.input_value(name)
        for key in ("ArrowDown", "ArrowDown", "Enter", "Enter", "1", "x"):
            settled(page).keyboard.press(key)
        assert page.input_value(name) != before
    assert not settled(page).locator("#last").inner_text() and not table.exists()


def test_a_name_starts_empty_is_completed_and_is_asked_about(page, table):
    typed(page, "ngla").keyboard.press("Escape")
    typed(page, "nmetal\n")
    expect(page.locator("#question .first")).to_have_text("Make the new class metal")
    assert not table.exists()
    typed(page, "\nnglass\n\nnmetal\nngla\n")
    expect(page.locator("#question .first")).to_have_text("Label as glass")
    typed(page, "\nnwood\n").keyboard.press("Escape")
    expect(page.locator("#question")).to_be_hidden()
    assert list(saved(table).values()) == ["metal", "glass", "metal", "glass"]


def test_a_class_is_renamed_and_keeps_its_key(page, table):
    for name in ("cERAMIC", "zinc", "Ceramic"):
        name_them(page, name)
    assert list(saved(table).values()) == ["Ceramic", "zinc", "Ceramic"]
    assert page.locator("#classes button").all_inner_texts()[-2].startswith("Ceramic")


def test_the_address_asks_for_the_token(browser, model, hundred):
    with reviewing(model, *hundred, Access("a+b/c=")) as client:
        with browser.new_page() as page:
            page.goto(str(client.base_url))
            page.keyboard.type("a+b/c=\n")
            expect(page.locator("#progress")).to_contain_text("0 of 100")
        with browser.new_page() as page:
            page.goto(f"{client.base_url}/?token=a+b/c=")
            expect(page.locator("#progress")).to_contain_text("0 of 100")


def test_a_file_that_is_gone_is_named_and_cannot_be_labelled(page, hundred, table):
    order, (folder,) = names(page), hundred[0]
    (folder / order[3]).write_bytes(encoded(noise(1)[0]))
    typed(page, "111")
    expect(page.locator("#views")).to_contain_text(f"{order[3]} has changed")
    expect(page.locator("#confirm")).to_be_disabled()
    assert len(typed(page, "1") and saved(table)) == 3
    for name in order[:2]:
        (folder / name).unlink()
    with pytest.warns(UserWarning, match=f"gone or have changed.*{order[0]}, in/{order[1]}"):
        assert len(read_listing(table, Hints()).splits["train"]) == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_settled_doubt_goes_and_a_doubted_review_comes_back(browser, small_vit, tmp_path):
    pets = save_digits(tmp_path / "pets", {0: "cat", 1: "dog"}, each=20)
    (pets / "cat/3.png").rename(pets / "dog/odd.png")
    (tmp_path / "in").mkdir()
    (pets / "cat/4.png").rename(tmp_path / "in/slip.png")
    table = tmp_path / "r.csv"

    def review(settings, keys, paths=()):
        settings = small_vit | settings
        model = turing_jax.fit(pets, None, settings, config="photos", workdir=tmp_path / "run")
        doubts = {} if paths else doubtful_labels(model)
        with (
            reviewing(model, paths or doubts, table, None, doubts) as c,
            opened(browser, c) as page,
        ):
            found = names(page), page.locator("#nearest figcaption").all_inner_texts()
            typed(page, keys)
        return found

    assert (first := review({}, "\n"))[0][0] == "odd.png" and first[1] == ["cat"] * 3
    review({}, "2", [tmp_path / "in"])
    second, _ = review({"data.add": str(table)}, "\n")
    assert second[0] == "slip.png" and "odd.png" not in second
    turing_jax.fit(pets, None, small_vit, config="photos", workdir=tmp_path / "run")
    assert not {"slip.png", "odd.png"} & set(
        re.findall(r"\w+\.png", (tmp_path / "run/doubtful_labels.csv").read_text())
    )


def test_an_inspected_picture_is_large_and_its_map_is_current(browser, tmp_path):
    fixture = ROOT / "tests/fixtures/inspect_v5"
    (tmp_path / "0.png").write_bytes(encoded(arrays_in(fixture / "expected.npz")["pixels"][1]))
    given = turing_jax.load(fixture, batch_size=1), [tmp_path], tmp_path / "r.csv"
    with contextlib.ExitStack() as server:
        client = server.enter_context(reviewing(*given))
        with opened(browser, client, 1920, 1080) as page:
            heat = page.locator("#views img").last
            assert (height := heat.bounding_box()["height"]) > 700
            page.click("#views")
            assert heat.bounding_box()["height"] == pytest.approx(3 * height)
            address = heat.get_attribute("src")
            answer = client.get(urljoin("/", address))
            assert answer.headers["cache-control"] == "no-store" and Image.open(
                io.BytesIO(answer.content)
            )
            server.close()
            with reviewing(*given, port=client.base_url.port):
                expect(heat).not_to_have_attribute("src", address)
            expect(typed(page, "m").locator("#views img").last).to_be_hidden()


def test_a_second_round_has_the_same_keys_finds_new_files_and_leads_with_the_flagged(
    browser, model, hundred, table
):
    for at, pixels in enumerate(digits()[0][:12]):
        (hundred[0][0] / f"turned{at}.png").write_bytes(encoded(np.rot90(pixels).copy()))
    with reviewing(model, *hundred) as client, opened(browser, client) as page:
        name_them(page, "00 first")
        keys = page.locator("#classes button").all_inner_texts()
        assert (flagged := len(names(page, ".card.flagged"))) > 1
        for _ in range(flagged):
            assert names(page, ".card.flagged")[0] == names(page)[0]
            page.locator(".card").first.click()
            typed(page, "x")
        (hundred[0][0] / "new.png").write_bytes(encoded(noise(1)[0]))
        page.reload()
        assert names(page)[0] == "new.png"
    pixels, labels = digits("train")
    relearnt = np.where(np.arange(len(labels)) % 2, labels.astype(str), "00 first")
    settings = {"model.backbone": "mlp", "exits.positions": "0", "train.epochs": 1}
    other = turing_jax.fit(pixels, relearnt, settings)
    assert other.class_names.index("00 first") < 2
    with reviewing(other, *hundred) as client, opened(browser, client) as page:
        assert page.locator("#classes button").all_inner_texts() == keys


def test_looking_back(page, table):
    order = names(page)
    name_them(page, "fox")
    typed(page, "1x2x")
    page.reload()
    settled(page).select_option("#show", "decided")
    page.select_option("#sort", "latest")
    assert names(page) == order[4::-1]
    page.select_option("#class", "fox")
    page.click("#undecide")
    assert settled(page).input_value("#class") == "" and names(page) == order[4:0:-1]
    page.select_option("#show", "discard")
    page.click("#everyone")
    assert names(page, ".selected") == [order[4], order[2]]
    page.click("#undecide")
    assert not names(page) and list(saved(table)) == [order[1], order[3]]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("width", [390, 1280, 1920])
def test_thirty_long_names_are_legible_and_unreadable_files_named(browser, model, hundred, width):
    (hundred[0][0] / "torn.png").write_text("?")
    with reviewing(model, *hundred) as client:
        for at, card in enumerate(asked(client).json()["cards"][-30:]):
            decision = {"decision": "relabel", "label": f"Acer pseudoplatanus variegatum {at}"}
            asked(client, "decisions", changes={card["key"]: decision})
        with opened(browser, client, width) as page:
            page.select_option("#show", "all")
            assert settled(page).evaluate("document.documentElement.scrollWidth") == width
            cut = "all => all.filter(each => each.scrollWidth > each.clientWidth + 1).length"
            assert not page.eval_on_selector_all("figcaption, button, header p", cut)
            assert page.locator("#show").bounding_box()["width"] > 120
            page.click("#unreadable summary")
            expect(page.locator("#unreadable div")).to_contain_text("torn.png")
            first, guess = shown(page), page.locator("#guesses button").nth(1)
            label = guess.inner_text().split()[0]
            guess.click()
            assert saved(settled(page) and hundred[1])[first] == label


def test_the_sample_comes_first_and_shows_how_often_the_model_is_wrong(browser, model, hundred):
    (folder,), table = hundred
    (folder / "sample").mkdir()
    for path in sorted(folder.glob("*.png"))[:60]:
        path.rename(folder / "sample" / path.name)
    with reviewing(model, *hundred, error_rate=0.05) as client, opened(browser, client) as page:
        order = names(page)
        assert sorted(order) == [f"{at:02}.png" for at in range(60)] != order
        typed(page, "000" + "\n" * 27).keyboard.press("ArrowRight")
        known = typed(page, "\n\n").locator("#known").inner_text()
    found = model.predict([folder / "sample" / name for name in order[:30]], error_rate=0.05)
    accepted = found.decision == "accept"
    wrong, count = accepted[:3].sum(), accepted.sum()
    assert "30 labels count. 2 more will" in known and wrong
    assert f"wrong on {wrong} of the {count} that it accepts" in known
    assert f"to {interval(wrong / count, count)[1]:.0%})" in known
    unflagged = np.sum(~found.flagged)
    assert f"At least {np.ceil((45 - unflagged) * 30 / unflagged):.0f} more labels" in known
    assert [row["sampled"] for row in rows_in(table)] == ["true"] * 30 + ["false"] * 2


def test_two_pages_a_restart_and_a_spreadsheet_lose_nothing(browser, model, hundred, monkeypatch):
    monkeypatch.setattr(decision_log, "SETTLE_SECONDS", 0)
    rng, table, expected, copy = np.random.default_rng(0), hundred[1], {}, None
    undos, counts = ([], []), dict.fromkeys(("saved", "refused", "undone", "stale", "restart"), 0)

    def step(page, own, key):
        name = shown(page)
        with page.expect_response(re.compile("decisions$|undo$")) as response:
            typed(page, key)
        if key == "u":
            name, label, before = own.pop()
            if restores := expected.get(name) == label:
                expected[name] = before
            counts["undone"] += restores
        elif response.value.ok:
            label = "" if key == "x" else str(int(key) - 1)
            own += [(name, label, expected.get(name))] * (expected.get(name) != label)
            expected[name] = label
        counts["saved" if response.value.ok else "refused"] += 1

    with contextlib.ExitStack() as server, contextlib.ExitStack() as tabs:
        client = server.enter_context(reviewing(model, *hundred))
        pages = [tabs.enter_context(opened(browser, client)) for _ in undos]
        for page in pages:
            page.select_option("#show", "all")
        for lot in rng.random(500):
            who = rng.integers(2)
            if lot < 0.02:
                server.close()
                server.enter_context(reviewing(model, *hundred, port=client.base_url.port))
                counts["restart"] += 1
            elif lot < 0.07 and table.exists():
                copy = table.read_text()
            elif lot < 0.15 and copy:
                table.write_text(copy.replace(",", ";"), "utf-8-sig")
                counts["stale"] += 1
            elif lot < 0.3:
                settled(pages[who]).locator(".card").nth(int(rng.integers(20))).click()
            else:
                step(pages[who], undos[who], rng.choice([*"123x", *"uu" * bool(undos[who])]))
        expected = {name: label for name, label in expected.items() if label is not None}
        until(lambda: "," in table.read_text() and saved(table) == expected, 30)
        captions = (
            "all => all.map(each => [each.title.split('/').pop(), each.lastChild.textContent])"
        )
        words = {name: label or "discarded" for name, label in expected.items()}
        for page in pages:
            until(lambda p=page: dict(p.eval_on_selector_all(".decided", captions)) == words, 30)
    assert min(counts.values()) >= 5, counts
