"""How quick the review page is with many pictures, in Chromium. It needs the extra `dev`.

  python -m benchmarks.review_page tests/fixtures/run_v3

The model is of 8x8 digits, and the pictures are noise. All but a hundred are decided at the start,
so that every decision rewrites a full table.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import Page, sync_playwright

from turing_jax.runtime.process import Parser, run_command

_IDLE = "document.body.ariaBusy === 'false'"
# From the key until the frame that shows the next picture, by the browser's clock.
_DECIDE = f"""async () => {{
    const start = performance.now(), frame = () => new Promise(requestAnimationFrame);
    document.body.dispatchEvent(new KeyboardEvent("keydown", {{key: "1", bubbles: true}}));
    do await frame(); while (!({_IDLE}));
    return (performance.now() - start) / 1000;
}}"""


def _opening(page: Page, address: str) -> float:
    start = time.perf_counter()
    page.goto(address, wait_until="commit")
    page.wait_for_function(f"() => document.body && {_IDLE}")
    return time.perf_counter() - start


def _measure(address: str) -> None:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for state in ("none decided", "nearly all decided"):
            opened = [_opening(page, address) for _ in range(5)]
            page.wait_for_timeout(1500)
            decided = [page.evaluate(_DECIDE) for _ in range(40)]
            print(
                f"{state}: it opens in {np.median(opened):.2f} s (at most {max(opened):.2f}), and "
                f"a decision takes {np.median(decided):.3f} s (at most {max(decided):.3f})"
            )
            page.keyboard.press("a")
            for box in page.locator(".card input").all()[:100]:
                box.dispatch_event("click")
            page.keyboard.press("2")
            page.wait_for_function(f"() => {_IDLE}")


def main() -> None:
    parser = Parser("benchmarks.review_page", __doc__)
    parser.add_argument("model")
    parser.add_argument("--pictures", type=int, default=10_000)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        noise = np.random.default_rng(0).integers(0, 256, (flags.pictures, 8, 8), np.uint8)
        for number, pixels in enumerate(noise):
            Image.fromarray(pixels).save(Path(folder) / f"{number}.png")
        line = [sys.executable, "-m", "turing_jax.commands.cli", "review", "--port=0", folder]
        line += [f"--model={flags.model}", f"--output={folder}/reviewed.csv"]
        with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as server:
            try:
                said = (re.search(r"http://\S+", each) for each in server.stderr or ())
                _measure(next(filter(None, said))[0])
            finally:
                server.terminate()


if __name__ == "__main__":
    run_command(main)
