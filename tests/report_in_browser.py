"""Opens the example project's report in headless Chromium, offline, in light and dark and on a phone's width.

Usage: report_in_browser.py ACCRETE [FOLDER]. With a folder, the screenshots are kept there.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

ROOT = Path(__file__).resolve().parent.parent
MARKUP = "<img src=x onerror=document.title='run'> & </p><script>document.title='run'</script>"


def write_report(accrete: str, folder: Path) -> Path:
    """Replays the year's first months, and then loses some flights for the audit to find."""
    project = folder / "examples/flights"
    shutil.copytree(ROOT / "examples/flights", project, ignore=shutil.ignore_patterns("lake", "target"))
    (folder / "data").symlink_to(ROOT / "data")
    (project / "models/about.yml").write_text(f'models: [{{name: timetable, description: "{MARKUP}"}}]')
    (project / "macros").mkdir(exist_ok=True)
    (project / "macros/lose.sql").write_text(
        "{% macro lose() %}{% do run_query(\"delete from timetable where dest = 'HNL' and flight_date < '2013-01-04'\") %}{% endmacro %}"
    )
    months = int(os.environ.get("MONTHS", "3"))

    def run(*words: str, month: int = months) -> None:
        subprocess.run([accrete, *words, "--quiet", "--vars", f"month: {month}"], cwd=project, check=True)

    for month in range(1, months + 1):
        if month == months:
            run("run-operation", "lose")
        run("build", "--event-time-start", f"2013-{month}-1", "--event-time-end", f"2013-{month}-28", month=month)
    run("report")
    return project / "target/report.html"


def brightness(page: Page, style: str) -> float:
    colour = page.evaluate(f"getComputedStyle(document.body).{style}")
    return sum(map(int, colour[4:-1].split(","))) / 3


def check(page: Page, report: Path, scheme: str) -> None:
    requests: list[str] = []
    complaints: list[str] = []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(report.as_uri())
    assert (requests, complaints) == ([report.as_uri()], [])

    paper, ink = brightness(page, "backgroundColor"), brightness(page, "color")
    assert (paper - ink if scheme == "light" else ink - paper) > 150
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), "the page scrolls sideways"

    assert page.locator(".description").inner_text() == MARKUP
    assert page.locator("script, img").count() == 0 and page.title() != "run"
    for part in [".timeline .critical", ".lineage .node.bad", ".runs .bar", ".files .read", ".calendar .missing"]:
        box = page.locator(part).first.bounding_box()
        assert box and box["width"] > 0 and box["height"] > 0, part
    page.locator(".lineage a", has_text="timetable").click()
    assert "never selected" in page.locator(":target").inner_text()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        report = write_report(os.path.abspath(sys.argv[1]), Path(folder))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for scheme, width in [("light", 1100), ("dark", 1100), ("light", 390)]:
            page = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 800}, offline=True)
            check(page, report, scheme)
            if len(sys.argv) > 2:
                page.screenshot(path=Path(sys.argv[2]) / f"report-{scheme}-{width}.png", full_page=True)
    print("the report holds in Chromium")


if __name__ == "__main__":
    main()
