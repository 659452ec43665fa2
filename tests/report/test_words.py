"""What reports and printouts say: true to metrics.json, plain, and accepted by the program."""

import html
import json
import re
import shlex

import numpy as np
import pytest
from sklearn.metrics import precision_score

import turing_jax
from tests.helpers import ROOT, blobs, digits, noise, save_digits
from tests.running import encoded
from turing_jax import fit_features
from turing_jax.calibration.conformal import rate_text, shortfall
from turing_jax.commands import predict
from turing_jax.errors import counted
from turing_jax.metrics import interval
from turing_jax.report import page as page_module
from turing_jax.report import plots
from turing_jax.report.summary import summary

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DRAW = page_module._plot
CUT_OFF = """() => {
    document.querySelectorAll("details").forEach((each) => (each.open = true));
    return [...document.querySelectorAll("body *")]
        .filter((each) => each.getBoundingClientRect().right > innerWidth + 1).length;
}"""


def text_of(folder):
    page = re.sub(
        r"(?s)<style>.*</style>|<details><summary>All settings.*",
        "",
        (folder / "report.html").read_text(),
    )
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", page)).split())


def feed_back(text, capsys):
    """Run each printed command, and again with each printed rate in place of its own."""
    (line,) = set(re.findall(r"turing predict .*? new/", text))
    start = [word for word in shlex.split(line)[2:] if "-rate=" not in word]
    flags = set(re.findall(r"--[a-z-]+-rate=[\d.e-]*\d", text))
    flags |= {
        f"--false-alarm-rate={each}" for each in re.findall(r"where (\S+%) is expected", text)
    }
    for arguments in [shlex.split(line)[2:], *([*start, flag] for flag in sorted(flags))]:
        predict.main(arguments)
        assert "new/0.png" in (said := capsys.readouterr()).out and "review" not in said.err
    return flags


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(predict, "tune", lambda **_: None)
    (tmp_path / "new").mkdir()
    (tmp_path / "new/0.png").write_bytes(encoded(digits()[0][0]))
    return tmp_path


@pytest.mark.parametrize("each", [4, 60])
def test_a_first_printout_is_plain_and_its_commands_run(small_vit, here, capsys, each):
    pets = save_digits(here / "pets", {0: "cat", 1: "dog", 2: "owl"}, each=each)
    turing_jax.fit(pets, None, small_vit, config="photos", workdir="my run")
    said = summary(json.loads((here / "my run/metrics.json").read_text()), "my run")
    assert said.startswith("How often is it right?") and "There is no test set" in said
    assert not re.search(r"\bfused|msp|exit1|block\d|\b1 images|test \d", said)
    flags = feed_back(said, capsys)
    assert flags == feed_back(text := text_of(here / "my run"), capsys)
    assert ("--error-rate=0.05" in flags) == (each == 60) and not re.search(r"block\d", text)
    flagged = json.loads((here / "my run/metrics.json").read_text())["verdict"]["sets"]["test"]
    cases = 'class="case"' in (here / "my run/report.html").read_text()
    assert ("nearest training images" in text) == cases == (flagged["flagged"] > 0) == (each == 60)


def test_inspections_rates_are_accepted_and_its_words_are_a_quality_engineers(
    here, capsys, monkeypatch
):
    monkeypatch.setattr(page_module, "_plot", DRAW)
    model = turing_jax.load(ROOT / "tests/fixtures/inspect_v5", batch_size=1)
    model.evaluate(noise(16, (28, 28, 3)), ["good"] * 3 + ["dent"] * 13, output=here / "out")
    text = text_of(here / "out")
    assert len(feed_back(text, capsys)) > 1 and text.count("(in force)") == 1
    assert not re.search("unseen_classes|fused|foreign", text) and "The colours of a map" in text
    assert "the clearest first: 12 of 13" in text and "Show 1 more" in text
    scores, metrics = (
        np.load(here / "out/scores.npz"),
        json.loads((here / "out/metrics.json").read_text()),
    )
    (line,) = plots.histogram(scores, metrics, "fused", "").axes[0].lines
    assert line.get_xdata()[0] == model.limits().score_above[0]


def test_a_printed_rate_is_never_below_what_the_model_can_keep():
    for held in range(1, 2000):
        text = rate_text(1 / (held + 1))
        assert not shortfall(held, rate := float(text[:-1]) / 100) and rate < 1.01 / (held + 1)
    assert [rate_text(each) for each in (0.05, 0.001, 0.07)] == ["5%", "0.1%", "7%"]
    assert [counted(n, "image[s] [is|are]") for n in (1, 1000)] == [
        "1 image is",
        "1,000 images are",
    ]


@pytest.fixture(scope="module")
def model():
    return fit_features(*blobs(400, 1, apart=0.45))


def test_a_class_that_the_model_lacks_is_in_the_matrix_and_the_precision(model, here):
    x, labels = blobs(600, 2, range(4), apart=0.45)
    metrics, said = model.evaluate(x, labels, output=here / "out"), model.predict(x).prediction
    row, text = np.bincount(said[labels == 3]), text_of(here / "out")
    assert f"3 (unknown) {' '.join(map(str, row))}" in text
    assert (
        f"3, which the model lacks, is taken for {row.argmax()}: {row.max()} of {row.sum()}" in text
    )
    assert f"the least noticed first: 12 of {row.sum()}" in text
    precisions = precision_score(labels, said, labels=range(3), average=None)
    for name, expected in zip("012", precisions, strict=True):
        assert (own := metrics["classes"][name])["precision"] == pytest.approx(expected)
        assert re.search(
            rf"{name} {own['images']} {own['recall']:.1%} \(.*?\) {expected:.1%}", text
        )
    page = (here / "out/report.html").read_text()
    assert (
        '<p class="broken">BROKEN' in page
        and "review the sample" in text
        and "candidates" not in text
    )
    for line in summary(metrics).splitlines():
        assert line.strip() in text


def test_with_groups_the_class_table_has_the_headlines_interval(model, here):
    x, labels = blobs(300, 2, apart=0.45)
    groups = np.strings.add(labels.astype(str), (np.arange(300) % 8).astype(str))
    classes = model.evaluate(x, labels, groups=groups, output=here / "out")["classes"]
    recall = min(each["recall"] for each in classes.values())
    low, high = interval(recall, 8)
    assert text_of(here / "out").count(f"{recall:.1%} ({100 * low:.0f} to {high:.0%})") == 2


def test_a_class_of_twelve_is_promised_no_rates_of_its_own():
    x, labels = blobs(600, 1)
    kept = (labels < 2) | (np.cumsum(labels == 2) <= 12)
    promises = fit_features(x[kept], labels[kept]).evaluate(*blobs(300, 2))["promises"]
    assert {each["class"] for each in promises} == {None, 0, 1}


def test_against_names_both_models_and_explains_both_accuracies(model, here):
    model.save("three")
    fit_features(*blobs(400, 1, range(4), apart=0.45)).save("four")
    x, labels = blobs(400, 2, range(4), apart=0.45)
    metrics = turing_jax.load("three").evaluate(x, labels, against="four", output=here / "out")
    text = text_of(here / "out")
    assert f"This model is three ({model.id}). The other is four" in text
    assert f"wrong {np.sum(labels == 3)} images of classes that only the other has" in text
    assert f"alone, this model is right {metrics['accuracy']:.1%}" in text


def test_advice_fits_the_case(model, tiny_run, tmp_path, capsys):
    with pytest.raises(turing_jax.TuringError, match="more images$"):
        model.predict(blobs(1, 0)[0], 0.001)
    paths = sorted(save_digits(tmp_path, {0: "a", 1: "b", 2: "c"}, "test", 9).glob("*/*.png"))
    turing_jax.load(tiny_run).evaluate(paths, np.repeat([0, 1, 2], 9))
    assert "subfolders" not in capsys.readouterr().err


def test_plots_show_no_false_peak_no_negative_rate_and_no_overlap(tiny_run):
    scores, metrics = (
        dict(np.load(tiny_run / "scores.npz")),
        json.loads((tiny_run / "metrics.json").read_text()),
    )
    assert plots.calibration(scores, metrics)[1].axes[0].get_ylim()[0] == 0
    scores["test/msp"] = np.random.default_rng(0).exponential(size=5000)
    figure = plots.histogram(scores, metrics | {"ood": {}}, "msp", "")
    assert figure.axes[0].patches[0].get_data().values[-1] < 0.006
    assert "(100 further right)" in figure.legends[0].texts[0].get_text()
    (figure,) = plots.early_exit(metrics)
    figure.draw_without_rendering()
    boxes = [each.get_window_extent() for each in figure.axes[0].texts]
    assert boxes and all(box.count_overlaps(boxes) == 1 for box in boxes)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [12, 50])
def test_no_report_is_cut_off_on_a_phone(browser, tiny_run, here, classes):
    rng = np.random.default_rng(0)
    names = np.array(
        [f"Acer_pseudoplatanus_variegatum_leaf_with_tar_spot_{n}" for n in range(classes + 1)]
    )
    centres, labels = 0.5 * rng.normal(size=(classes + 1, 48)), rng.integers(classes + 1, size=4000)
    x, fitted = (
        centres[labels] + rng.normal(size=(4000, 48)),
        (labels < classes) & (np.arange(4000) < 2500),
    )
    both = [fit_features(x[fitted][n:], names[labels][fitted][n:]) for n in (0, 1000)]
    both[0].evaluate(x[2500:], names[labels[2500:]], against=both[1], output=here / "many")
    inspecting = turing_jax.load(ROOT / "tests/fixtures/inspect_v5", batch_size=1)
    inspecting.evaluate(noise(6, (28, 28, 3)), ["good"] * 3 + [names[0]] * 3, output=here / "parts")
    with browser.new_page(viewport={"width": 390, "height": 800}) as page:
        for folder in (here / "many", tiny_run, here / "parts"):
            page.goto((folder / "report.html").as_uri())
            assert page.evaluate(CUT_OFF) == 0, folder
        small = page.locator(".views").first.bounding_box()["height"]
        page.locator(".views").first.click()
        assert page.locator(".views").first.bounding_box()["height"] > 2 * small
