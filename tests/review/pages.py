"""Working the review page in a browser."""

import contextlib

from playwright.sync_api import expect

from tests.helpers import rows_in

expect.set_options(timeout=30_000)


@contextlib.contextmanager
def opened(browser, client, width=1280, height=750, **options):
    with browser.new_page(viewport={"width": width, "height": height}, **options) as page:
        faults, asked = [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: asked.append(request.url))
        page.goto(str(client.base_url))
        yield settled(page)
    assert not faults and all(url.startswith(str(client.base_url)) for url in asked)


def settled(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")
    return page


def names(page, selector=".card"):
    titles = settled(page).eval_on_selector_all(selector, "all => all.map(each => each.title)")
    return [title.rpartition("/")[2] for title in titles]


def saved(table):
    return {row["path"].rpartition("/")[2]: row["label"] for row in rows_in(table)}


def name_them(page, label):
    page.keyboard.press("n")
    page.keyboard.type(f"{label}\n")
    if page.locator("#question").is_visible():
        page.keyboard.press("Enter")
    settled(page)
