"""The explorer in a real JupyterLab, in a real browser."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time

import pytest

pytest.importorskip("jupyterlab")
sync_api = pytest.importorskip("playwright.sync_api")
pytest.importorskip("torch")

import nbformat

from parity_tests.plot.test_saved_runs import saved_run, warm_cosine

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium")]

SETTINGS = {
    "@jupyterlab/apputils-extension/themes": {"theme": "JupyterLab Dark"},
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false"},
}
CURVES = """() => document.querySelector(".js-plotly-plot")._fullData
    .filter(trace => trace.visible).map(trace => [trace.name, Array.from(trace.y)])"""


@pytest.fixture
def notebook_url(tmp_path):
    saved_run(tmp_path / "run.pt", warm_cosine, 20, 50, steps_per_epoch=5, epoch=3)
    cell = nbformat.v4.new_code_cell('from functrain import plot\nplot.explorer("run.pt")')
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=[cell], metadata=metadata), tmp_path / "a.ipynb")
    for name, values in SETTINGS.items():
        path = tmp_path / "lab" / "user-settings" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    token = secrets.token_hex()
    folders = dict.fromkeys(("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR"), str(tmp_path))
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    env = os.environ | folders | {"JUPYTER_TOKEN": token}
    with subprocess.Popen(command, cwd=tmp_path, env=env) as server:
        try:
            while not (started := list(tmp_path.glob("jpserver-*-open.html"))):
                assert server.poll() is None
                time.sleep(0.2)
            about = started[0].with_name(started[0].name.replace("-open.html", ".json"))
            yield f"{json.loads(about.read_text())['url']}lab/tree/a.ipynb?token={token}"
        finally:
            server.terminate()


def test_a_reloaded_page_has_the_same_curves_and_fits_its_window(notebook_url, tmp_path):
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 900, "height": 1100})
        page.set_default_timeout(120_000)
        frames = []
        page.on("websocket", lambda one: one.on("framereceived", lambda data: frames.append(data)))
        page.goto(notebook_url)
        page.get_by_text("| Idle").wait_for()
        page.locator(".jp-CodeCell .cm-content").click()
        page.keyboard.press("Control+Enter")
        page.get_by_label("schedule", exact=True).select_option("warmup_cosine")
        page.get_by_label("PyTorch's curve").check()
        page.get_by_text("Compared with torch's SequentialLR").wait_for()
        page.get_by_role("button", name="Pin", exact=True).click()
        legend = page.locator(".legendtext", has_text="pin 1: warmup_cosine")
        legend.wait_for()
        before = page.evaluate(CURVES)
        assert [len(rates) for _, rates in before] == [50, 50, 50, 50, 50, 2]

        page.keyboard.press("Control+s")
        while "widget-view" not in (tmp_path / "a.ipynb").read_text():
            page.wait_for_timeout(200)
        page.reload()
        legend.wait_for()
        assert page.evaluate(CURVES) == before
        page.screenshot(path=tmp_path / "page.png")
        picture = page.locator(".main-svg").first.bounding_box()
        output = page.locator(".jp-OutputArea").bounding_box()
        assert picture["x"] + picture["width"] <= output["x"] + output["width"]

        page.get_by_label("epochs", exact=True).fill("20")
        page.keyboard.press("Enter")
        page.get_by_text("at all 100 steps").wait_for()
        page.wait_for_timeout(1000)  # for the browser's answer, in which plotly may raise
        assert frames
        assert not [frame for frame in frames if '"traceback"' in repr(frame)]
        browser.close()
