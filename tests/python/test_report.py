"""report.html, as headless Chromium shows it."""

import csv
import json
import random
import shutil

import pytest
from playwright.sync_api import sync_playwright

CLASSES = ['<b>&"', "</table><script>document.title='run'</script>", "größer & <i>"]

MODEL = """
[Model]
loss = cross
epochs = 5
batch_size = 8

[Optimizer]
learning_rate = 0.05

[train_set]
type = csv
path = data.csv
label = <u>kind
validation_split = 0.25

[x]
type = input
input_shape = 2

[branch]
type = fully_connected
unit = 2

[sum]
type = addition
input_layers = x, branch

[out]
type = fully_connected
unit = 3
activation = softmax
"""


@pytest.fixture
def page():
    chromium = shutil.which("chromium")
    assert chromium, "this test needs chromium on PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser.new_page(viewport={"width": 1150, "height": 900})
        browser.close()


def test_the_report_shows_the_run_and_names_stay_text(trainer, tmp_path, page):
    rng = random.Random(0)
    with open(tmp_path / "data.csv", "w", newline="", encoding="utf-8") as file:
        rows = [[i % 3 + rng.gauss(0, 0.4), rng.random(), CLASSES[i % 3]] for i in range(120)]
        csv.writer(file).writerows([["a", "b", "<u>kind"], *rows])
    (tmp_path / "<em>&.ini").write_text(MODEL)
    trainer("train", "<em>&.ini", "--out", "run")
    scores = json.loads(trainer("eval", "<em>&.ini", "--out", "run", "--json"))

    report = (tmp_path / "run/report.html").as_uri()
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report)

    def texts(selector):
        return page.locator(selector).all_text_contents()

    assert requests == [report]
    assert page.locator("script, b, i, u, em").count() == 0
    assert texts("h1") == ["<em>&.ini"]
    assert texts(".confusion tbody th") == texts(".confusion thead th") == sorted(CLASSES)
    assert texts(".confusion tbody td") == [str(n) for row in scores["confusion"] for n in row]
    assert f"{scores['accuracy']:.4f}" in texts(".figures dd")
    assert "<u>kind" in texts(".settings td")

    # A dot for each epoch on three curves: two losses and the accuracy.
    assert page.locator(".curves circle").count() == 3 * 5
    assert {"x", "branch", "sum", "out"} <= set(texts(".graph text"))
    assert texts(".graph text") == texts(".layers td:first-child")
    assert page.locator(".graph path").count() >= len(texts(".graph text"))
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
