"""The review page in a real browser."""

import re
import shlex
import signal

import pytest
from playwright.sync_api import expect

from tests.helpers import ROOT, TURING, command, digits, noise, rows_in, save_digits
from tests.review.pages import name_them, names, opened, saved, settled
from tests.running import commanded, encoded, reviewing, until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("width", [1280, 375])
def test_only_what_is_chosen_changes_and_undo_restores_it(browser, model, hundred, width):
    with reviewing(model, *hundred) as client, opened(browser, client, width) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == width
        for part in ("#confirm", "#discard", "#undo", "#label", "#views img"):
            expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
        page.locator(".card input").first.click()  # and then hidden by the filter
        hidden = names(page, ".selected")[0]
        page.fill("#search", f"{(int(hidden[-5]) + 1) % 10}.png")
        page.select_option("#sort", "name")
        listed = names(page)
        assert len(listed) == 10 and listed == sorted(listed)
        page.locator(".card input").nth(1).click()
        page.locator(".card").nth(4).click()
        page.locator(".card").nth(7).click()
        page.fill("#label", "<img src=x>")
        page.click("#naming button")
        page.click("#question .first")
        three = dict.fromkeys([listed[1], listed[4], listed[7]], "<img src=x>")
        assert len(names(page)) == 7 and saved(hundred[1]) == three
        expect(page.locator("#classes button").last).to_contain_text("<img src=x>")

        page.fill("#search", "")
        page.keyboard.press("Escape")
        page.locator(".card").first.click()
        order, keys = names(page), "12345" * 3 + "1234x"
        page.keyboard.type(keys)
        labels = [*(str(model.class_names[int(key) - 1]) for key in keys[:-1]), ""]
        assert names(page, ".shown") == [order[20]]
        assert saved(hundred[1]) == three | dict(zip(order, labels, strict=False))
        page.click("#undo")
        assert names(page, ".shown") == [order[19]] and order[19] not in saved(hundred[1])
        page.keyboard.type("u" * 19)
        assert names(page) == order and saved(hundred[1]) == three
        page.keyboard.press("ArrowDown")
        (below,) = names(page, ".shown")
        page.keyboard.press("Enter")
        settled(page)
        guess = model.predict(hundred[0][0] / below).prediction[0]
        assert order.index(below) > 1 and saved(hundred[1]) == three | {below: str(guess)}


@pytest.mark.parametrize("width", [1280, 375])
def test_what_was_shown_as_saved_outlives_a_reload_and_a_kill(browser, tiny_run, hundred, width):
    (folder,), table = hundred
    (folder / "00.png").rename(folder / "<i>50% a#1 b? c+d é.png")
    arguments = "review", f"--model={tiny_run}", f"--output={table}", folder
    with commanded(*arguments) as client, opened(browser, client, width) as page:
        page.fill("#search", "50%")
        expect(page.locator("#name")).to_contain_text("<i>50% a#1 b? c+d é.png")
        expect(page.locator("#views img")).to_have_js_property("naturalWidth", 8)
        page.keyboard.press("Escape")
        page.fill("#search", "50%")
        page.click("#label")
        page.keyboard.type("odd\n\n")
        settled(page).reload()
        expect(page.locator("#progress")).to_contain_text("1 of 100")
        page.keyboard.press("x")
        first = names(page, ".shown")
        client.process.kill()
        client.process.wait()
        page.keyboard.type("111")
        expect(page.locator("#failure")).to_contain_text("does not answer")
        assert names(page, ".shown") == first and len(saved(table)) == 2
        with commanded(*arguments, port=client.base_url.port):
            page.keyboard.press("1")
            expect(page.locator("#failure")).to_be_hidden()
            settled(page).reload()
            settled(page).select_option("#show", "decided")
            assert set(names(page)) == saved(table).keys() and len(saved(table)) == 3
    assert saved(table)["<i>50% a#1 b? c+d é.png"] == "odd" and first[0] in saved(table)


def test_ten_thousand_pictures_are_drawn_a_page_at_a_time(browser, model, tmp_path):
    for at, pixels in enumerate(noise(10_000)):
        (tmp_path / f"{at}.png").write_bytes(encoded(pixels))
    table = tmp_path / "r.csv"
    with reviewing(model, [tmp_path], table) as client, opened(browser, client) as page:
        first = names(page)
        page.click("#later")
        assert len(first) == 200 and set(first).isdisjoint(names(page))
        size = int(page.locator(".block").first.inner_text().split()[0])
        page.locator(".block button").first.click()
        page.keyboard.press("x")
        expect(page.locator("#progress")).to_contain_text(f"{size} of 10000")
        assert len(rows_in(table)) == size


def test_the_manuals_loop_learns_a_class_and_proves_its_rate(browser, small_vit, tmp_path):
    lines = re.findall(r"^turing (.*?)(?: &)?$", (ROOT / "docs/review.md").read_text(), re.M)
    train, serve, review, retrain = map(shlex.split, lines)
    small = [f"--config.{name}={value}" for name, value in small_vit.items()]

    def turing(*arguments):
        assert (result := command(TURING, *arguments, cwd=tmp_path)).returncode == 0, result.stderr
        return result.stdout

    known = {0: "metal", 1: "paper", 3: "plastic"}
    save_digits(tmp_path / "waste", known, each=60)
    (pixels, labels), kinds = digits("train"), known | {4: "glass", 6: "junk"}
    sent = [(f"{kinds[n]}.png", encoded(x)) for n in kinds for x in pixels[labels == n][60:100]]
    form, keys = [("files", each) for each in sent], {"metal": "1", "paper": "2", "plastic": "3"}
    turing(*train, *small)
    with commanded(*serve, cwd=tmp_path) as server:
        until(lambda: server.get("/ready").is_success)
        before = server.post("/predict", files=form).json()
        with commanded(*review, cwd=tmp_path) as client, opened(browser, client) as page:
            for kind in [re.search("-([a-z]+)", name)[1] for name in names(page)]:
                if kind == "glass":
                    name_them(settled(page), kind)
                else:
                    page.keyboard.press(keys.get(kind, "0"))
            expect(settled(page).locator("#known")).to_contain_text("200 labels count")
        said = turing(*retrain, *small)
        assert "This model is better" in said and "--error-rate=0.05 accepts" in said
        server.process.send_signal(signal.SIGHUP)
        until(lambda: server.get("/model").json()["model"] != before["model"])
        after = server.post("/predict", files=form).json()["results"]
    accepted = [row for row in after if row["decision"] == "accept"]
    assert len(accepted) > 100 and sum(row["prediction"] == "glass" for row in accepted) > 20
    assert sum(row["prediction"] not in row["path"] for row in accepted) < 0.05 * len(accepted)
