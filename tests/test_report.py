"""The report, in a real browser."""

import os
import re
import shutil

import numpy as np
import pytest
import torch
from oracle import heavy_tailed, quiet_plan
from playwright.sync_api import sync_playwright

from evenbatch import Chunks, Plan, Watch
from evenbatch.cli import main
from evenbatch.planning import view_of
from evenbatch.report._survey import Survey
from evenbatch.watching._clock import Clock

HOSTILE = "<img src=x onerror=alert(1)> $a_$ &amp;"


@pytest.fixture
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def luminance(colour):
    return np.mean([float(part) for part in re.findall(r"[\d.]+", colour)[:3]])


def test_the_page_in_light_and_dark(browser, tmp_path):
    np.save(source := tmp_path / f"{HOSTILE}.npy", heavy_tailed(3000))
    flags = ["--max-total", "300", "--oversize", "skip", "--ranks", "4"]
    assert main(["plan", str(source), *flags, "--html", str(tmp_path / "r.html")]) == 0
    assert (tmp_path / "r.html").stat().st_size < 2_000_000
    for scheme, width in [("light", 1200), ("dark", 380)]:
        page, requests = (
            browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 800}),
            [],
        )
        page.on("request", lambda request, seen=requests: seen.append(request.url))
        page.goto((tmp_path / "r.html").as_uri())
        assert len(requests) == 1 and not page.locator("img, script").count()
        assert page.inner_text("h1") == str(source)
        assert page.locator("svg").count() == 5  # none of padding, for summed sizes
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        text = page.inner_text("body")
        for words in ("exceed a cap", "predicted from the cost", "512 ranks", "true shuffle"):
            assert words in text
        ink = page.evaluate("getComputedStyle(document.querySelector('svg text')).fill")
        paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (luminance(paper) - luminance(ink)) * (1 if scheme == "light" else -1) > 150


def test_the_page_of_a_watched_run(browser, tmp_path, monkeypatch):
    seconds, model = [0.0], torch.nn.Linear(1, 1)
    monkeypatch.setattr(Clock, "mark", staticmethod(lambda: seconds[0]))
    batches = np.split(heavy_tailed(12_000), 3000)
    for batch in (watch := Watch(model, batches, sizes=lambda b: {HOSTILE: b, "b": b % 3})):
        output = model(torch.ones(1))
        seconds[0] += 0.01 + batch.sum() / 1e4
        output.backward()
    watch.report().save(path := tmp_path / "watch.html")
    assert path.stat().st_size < 2_000_000
    for scheme, width in [("light", 1200), ("dark", 380)]:
        page = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 800})
        page.goto(path.as_uri())
        assert not page.locator("img, script").count() and page.locator("svg").count() == 3
        assert page.inner_text("strong") == str(watch.report()).splitlines()[0]
        assert f"× {HOSTILE}" in page.inner_text("body")
        assert {"rank 0", "fitted"} <= set(page.locator("svg text").all_text_contents())
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        box = page.locator("svg").first.bounding_box()
        assert box["height"] == pytest.approx(0.32 * box["width"], rel=0.02)


def test_labels_stay_text_in_a_notebook(browser):
    sizes = {HOSTILE: heavy_tailed(200), "b": heavy_tailed(200, 1)}
    page = browser.new_page()
    page.set_content(Plan(sizes, max_total={HOSTILE: 900})._repr_html_())
    assert not page.locator("img").count()
    assert any(HOSTILE in label for label in page.locator("svg text").all_text_contents())
    assert f"heaviest batch ({HOSTILE})" in page.inner_text("body")


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ([0], {"max_total": 1, "num_replicas": 2}),
        (
            heavy_tailed(500),
            {"batch_size": 7, "padded": True, "drop_last": True, "chunks": Chunks(99)},
        ),
        (heavy_tailed(500), {"global_batch_size": 8, "num_samples": 90, "accumulation_steps": 2}),
    ],
)
def test_every_mode_has_a_view(sizes, options):
    plan = quiet_plan(sizes, **options)
    assert f"<td>{plan.num_steps}</td>" in plan._repr_html_()


def test_estimates_say_so():
    plan = Plan(heavy_tailed(200_000), batch_size=8, num_replicas=4)
    survey, exact = Survey(view_of(plan), 0, samples=30_000), plan.stats()
    assert "estimated from the first" in survey.caveat and not Survey(view_of(plan), 0).caveat
    assert (survey.stats.steps, survey.stats.lower_bound) == (exact.steps, exact.lower_bound)
    assert survey.stats.balance == pytest.approx(exact.balance, abs=0.02)


def test_the_page_replaces_no_data(tmp_path, capsys):
    np.save(source := tmp_path / "a.npy", [1, 2])
    assert main(["plan", str(source), "--batch-size", "1", "--html", str(source)]) == 1
    assert "is no .html file" in capsys.readouterr().err
    assert np.load(source).tolist() == [1, 2]
