"""report.html, as headless Chromium shows it."""

import csv
import json
import random
import shutil

import numpy as np
import pytest
import soundfile
from PIL import Image
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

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


def test_mistakes_are_shown_as_pictures_clips_and_rows(trainer, tmp_path, page):
    rng = np.random.default_rng(0)
    rows = ["<u>size,shop,label"]
    for index in range(40):
        # The last of each class is labelled wrongly.
        level, name = (index % 2) ^ (index >= 38), "ab"[index % 2]
        for folder in ("pictures", "clips"):
            (tmp_path / folder / name).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 50, (8, 8, 3), np.uint8) + np.uint8(200 * level)
        Image.fromarray(pixels).save(tmp_path / f"pictures/{name}/{index}.png")
        tone = np.sin((0.2 + level + 0.001 * index) * np.arange(4000)) / 2
        soundfile.write(tmp_path / f"clips/{name}/{index}.wav", tone, 8000)
        rows.append(f"{level + index / 1000},<i>shop,{name}")
    (tmp_path / "rows.csv").write_text("\n".join(rows) + "\n")

    for data, names in [
        ("pictures", ["38.png", "39.png"]),
        ("clips", ["38.wav", "39.wav"]),
        ("rows.csv", ["rows.csv:40", "rows.csv:41"]),
    ]:
        trainer("init", data, "--force")
        trainer("train", "--set", f"test_set.path={data}", "--set", "model.epochs=25")
        page.goto((tmp_path / "runs/model/report.html").as_uri())
        captions = page.locator(".mistakes figcaption").all_text_contents()
        assert captions and all(caption.endswith(tuple(names)) for caption in captions), captions
        if data == "pictures":
            assert page.evaluate("document.querySelector('.mistakes img').naturalWidth") == 8
        elif data == "clips":
            page.wait_for_function("document.querySelector('.mistakes audio').duration == 0.5")
        else:
            assert page.locator(".mistakes th").first.text_content() == "<u>size"
            assert page.locator("i, u").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_runs_are_drawn_together_and_tensorboard_reads_them(trainer, repository, tmp_path, page):
    trainer("init", repository / "datasets/penguins.csv")
    trainer("train", "--out", "<b>one", "--set", "model.epochs=3")
    trainer("train", "--out", "two", "--set", "model.epochs=9", "--seed", 1, "--max-steps", 20)
    trainer("train", "--out", "two", "--set", "model.epochs=5", "--resume")
    trainer("compare", "<b>one", "two", "-o", "both.html")
    page.goto((tmp_path / "both.html").as_uri())
    chart = page.locator(".curves svg").first
    assert chart.locator("circle").count() == 3 + 5
    assert {"<b>one", "two"} <= {text.strip() for text in chart.locator("text").all_text_contents()}
    assert page.locator("b").count() == 0 and "seed" in page.locator(".runs td").all_text_contents()

    events = EventAccumulator(str(tmp_path / "two")).Reload()
    lines = [json.loads(line) for line in (tmp_path / "two/metrics.jsonl").read_text().splitlines()]
    for tag in ("train/loss", "valid/loss", "valid/accuracy"):
        expected = [(line["steps"], pytest.approx(line[tag.replace("/", "_")])) for line in lines]
        assert [(event.step, event.value) for event in events.Scalars(tag)] == expected
