"""Opens real reports in Chromium. SWEEP_BIN names the program, CHROMIUM the browser, PYTHON one with PyTorch,
and CUDA_PYTHON one with PyTorch for CUDA.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from playwright.sync_api import sync_playwright

HERE = Path(__file__).resolve().parent
SWEEP = Path(os.environ.get("SWEEP_BIN", HERE / "../../target/debug/sweep")).resolve()
MIB = 1 << 20

# Neither holds a dot or a slash, so that they can name a module and a file.
IMAGE = "<img src=x onerror=alert(1)>"
SCRIPT = "<script>alert(2)<script>"
MOCK_CARD = ["--device", "cuda", "--launcher", "sh worker.sh"]
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]

# What a reader would take from a chart: the places of its marks on the screen, against those of its axes' labels.
READ_CHART = """figure => {
    const middle = element => {
        const box = element.getBoundingClientRect();
        return [box.x + box.width / 2, box.y + box.height / 2];
    };
    const all = selector => [...figure.querySelectorAll(selector)];
    const scale = (labels, places, warp = value => value, unwarp = warp) => place => {
        const [low, high] = [labels[0], labels.at(-1)].map(label => warp(Number(label.textContent)));
        return unwarp(low + (high - low) * (place - places[0]) / (places.at(-1) - places[0]));
    };
    const warps = figure.textContent.includes('logarithmic') ? [Math.log, Math.exp] : [];
    const across = all('.axes .x');
    const x = across.length ? scale(across, across.map(label => middle(label)[0]), ...warps) : () => null;
    const y = scale(all('.axes .y'), all('.axes line').map(line => middle(line)[1]));
    const read = selector => all(selector).map(middle).map(([left, top]) => [x(left), y(top)]);
    return {
        series: [0, 1].map(style => read(`.point .series-${style}`)),
        failures: read('.failure path').map(place => place[0]),
        limit: read('.plot .limit').map(place => place[1]),
        answers: read('.recommended line, .largest line').map(place => place[0]),
        peak: read('.peak circle').map(place => place[1]),
        highest: Math.max(...all('.plot polygon').map(area => y(area.getBoundingClientRect().top))),
        top: Number(all('.axes .y').at(-1).textContent),
    };
}"""

# For each row that opens, its bytes and the sum of the rows under it.
READ_SUMS = """tree => [...tree.querySelectorAll('details')].map(details => {
    const [own, ...parts] = [...details.children].map(it => Number((it.querySelector('summary') ?? it).dataset.bytes));
    return [own, parts.reduce((sum, bytes) => sum + bytes, 0)];
})"""


def find_browser():
    names = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    return next(filter(None, map(shutil.which, names)))


class Pages(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        playwright = cls.enterClassContext(sync_playwright())
        cls.browser = playwright.chromium.launch(executable_path=find_browser(), args=QUIET)
        cls.addClassCleanup(cls.browser.close)
        mock = {"GPU_NAME": IMAGE, "LAST_WORDS": f"</pre>{IMAGE}<script>alert(3)</script>"}
        cls.environment = {**os.environ, **mock, "CUDA_VISIBLE_DEVICES": ""}

    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        shutil.copy(HERE / "worker.sh", self.folder)
        self.page = self.enterContext(self.browser.new_page(offline=True))
        self.page.set_default_timeout(120_000)
        self.surprises = []
        self.page.on("request", lambda it: it.is_navigation_request() or self.surprises.append(it.url))
        self.page.on("console", lambda it: self.surprises.append(it.text))
        self.page.on("pageerror", lambda it: self.surprises.append(str(it)))
        self.page.on("dialog", lambda it: (self.surprises.append(it.message), it.dismiss()))

    def tearDown(self):
        self.assertEqual(self.surprises, [])
        self.assertEqual(self.page.locator("script, img, link, iframe, [src], [href], [onerror]").count(), 0)

    def write(self, name, flags, words):
        command = [SWEEP, *flags, "--output", name, *words]
        run = subprocess.run(command, cwd=self.folder, env=self.environment, capture_output=True, text=True)
        self.assertIn(run.returncode, (0, 1, 3), run.stderr)
        return self.folder / name

    def open(self, *flags, words=()):
        self.page.goto(self.write("report.html", flags, words).as_uri())

    def open_with_json(self, *flags):
        self.open(*flags)
        return json.loads(self.write("report.json", flags, ()).read_text())

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def charts(self):
        return [figure.evaluate(READ_CHART) for figure in self.page.locator("figure:visible").all()]

    def assert_near(self, seen, expected):
        """As near as a pixel allows."""
        self.assertEqual(len(seen), len(expected), (seen, expected))
        for one, other in zip(seen, expected, strict=True):
            self.assertLess(abs(one - other), 0.005 * max(expected), (seen, expected))

    def assert_series(self, points, trials, field, unit=1):
        self.assert_near([x for x, _ in points], [trial["batch"] for trial in trials])
        self.assert_near([y for _, y in points], [trial[field] / unit for trial in trials])

    def test_a_sweep_draws_the_figures_of_its_json_and_no_others(self):
        for batches in ["8,32,64,77,90", "2,4,8,64,77,4096"]:
            report = self.open_with_json(*MOCK_CARD, "--memory", "20GiB", "--batch-sizes", batches)
            answers = [report["recommended_batch"], report["max_batch"]]
            self.assertEqual(self.texts(".tile b"), [*map(str, answers), "20480 MiB"])
            self.assertEqual(self.texts("figcaption span"), ["MiB, measured", "images/s, measured"])
            self.assertEqual(self.texts("td:first-child"), batches.split(","))
            passed, failed = report["trials"][:-2], report["trials"][-2:]
            memory, speed = self.charts()
            self.assert_series(memory["series"][0], passed, "needed_bytes", MIB)
            self.assert_series(memory["series"][1], passed, "allocated_bytes", MIB)
            self.assert_series(speed["series"][0], passed, "images_per_second")
            self.assert_near(memory["limit"], [report["limit_bytes"] / MIB])
            self.assert_near(sorted(memory["answers"]), answers)
            self.assert_near(memory["failures"], [trial["batch"] for trial in failed])

    def test_an_estimate_says_so_and_a_far_limit_does_not_flatten_it(self):
        report = self.open_with_json("--gpu", "1000GiB", "--batch-sizes", "4")
        self.assertEqual(self.texts("figcaption span"), ["MiB, estimated"])
        (memory,) = self.charts()
        self.assert_series(memory["series"][0], report["trials"], "needed_bytes", MIB)
        self.assertGreater(memory["series"][0][0][1], memory["top"] / 2)
        self.assertIn(f"limit {report['limit_bytes'] // MIB} MiB, above the scale", self.texts(".legend li"))

    def test_remedies_are_drawn_as_memory_against_time_beside_the_activities(self):
        script = HERE / "../cases/remedies/plain.py"
        words = ["--", os.environ["CUDA_PYTHON"], script, "unet3d", "--batch-size={batch}", "--validation-batch=1"]
        flags = ["exec", "--estimate", "--gpu", "h100-80gb", "--memory", "24GiB", "--batch-sizes", "2"]
        self.open(*flags, words=words)
        report = json.loads(self.write("report.json", flags, words).read_text())
        remedies = report["advice"][0]["remedies"]
        chart = self.page.locator(".remedies figure").evaluate(READ_CHART)
        points = [points[0] for points in chart["series"]]
        self.assert_near([x for x, _ in points], [remedy["step_seconds"] for remedy in remedies[:2]])
        self.assert_near([y for _, y in points], [remedy["needed_bytes"] / MIB for remedy in remedies[:2]])
        self.assert_near(chart["limit"], [report["limit_bytes"] / MIB])
        self.assertIn("checkpointing", self.texts(".remedies .legend li"))
        self.assertEqual(self.texts("table:has-text('activity at') td:first-child"), ["training", "validation"])

    def test_a_sweep_without_figures_draws_nothing(self):
        self.open(*MOCK_CARD, "--batch-sizes", "100,200")
        self.assertEqual((self.charts(), self.texts(".tile b")[:2]), ([], ["none", "none"]))
        self.assertIn("No batch fits", self.page.inner_text(".answer"))

    def test_variants_share_a_chart_and_each_has_its_own(self):
        report = self.open_with_json("--gpu", "16GiB", "--batch-sizes", "2,4", "--vary", "train.precision=f32,f16")
        self.page.get_by_text("Charts of train.precision=f16").click()
        both, own = self.charts()
        self.assert_series(both["series"][0], report["trials"][:2], "needed_bytes", MIB)
        self.assert_series(both["series"][1], report["trials"][2:], "needed_bytes", MIB)
        self.assert_series(own["series"][1], report["trials"][2:], "allocated_bytes", MIB)

    def test_the_timeline_and_every_tree_give_the_peak(self):
        alive = self.open_with_json("profile", "--gpu", "t4", "--batch-size", "4")["alive"]
        (timeline,) = self.charts()
        self.assert_near([*timeline["peak"], timeline["highest"]], [alive["bytes"] / MIB] * 2)
        dot = self.page.locator(".peak circle").bounding_box()
        band = self.page.locator(f".phases > [title^='{alive['phase']} {alive['step']}']").bounding_box()
        self.assertTrue(band["x"] - 1 <= dot["x"] + dot["width"] / 2 <= band["x"] + band["width"] + 1)
        for view in ["module", "line", "kind"]:
            self.page.get_by_label(f"By {view}").check()
            tree = self.page.locator(".tree:visible")
            rows = tree.locator(":scope > .row, :scope > details > .row")
            sizes = rows.evaluate_all("rows => rows.map(row => Number(row.dataset.bytes))")
            self.assertEqual(sum(sizes), alive["bytes"])
            own, parts = zip(*tree.evaluate(READ_SUMS), strict=True)
            self.assertEqual(own, parts)
            if view != "module":
                self.assertEqual(sizes[:5], [group["bytes"] for group in alive[f"by_{view}"][:5]])

    def test_clicks_lead_to_a_tensor_of_the_json(self):
        alive = self.open_with_json("profile", "--gpu", "t4", "--batch-size", "4")["alive"]
        place, names = self.page.locator(".by-kind"), []
        while (branches := place.locator(":scope > details")).count():
            place = branches.first
            self.assertFalse(place.locator(":scope > :nth-child(2)").is_visible())
            place.locator(":scope > summary").click()
            names.append(place.locator(":scope > summary > span").inner_text())
        leaf = place.locator(":scope > div").first
        self.assertTrue(leaf.is_visible())
        shape, dtype = leaf.locator("code").inner_text().rsplit(" ", 1)
        wanted = {"module": names[-2], "line": names[-1], "shape": json.loads(shape), "dtype": dtype}
        tensors = [tensor for tensor in alive["tensors"] if wanted.items() <= tensor.items()]
        self.assertEqual(names[0], "activations")
        self.assertEqual(int(leaf.get_attribute("data-bytes")), sum(tensor["bytes"] for tensor in tensors))

    def test_the_breakdown_works_by_keyboard(self):
        self.open("profile", "--gpu", "t4")
        for key in ["Tab", "ArrowRight", "Tab", "Enter", "Tab", "Space"]:
            self.page.keyboard.press(key)
        self.assertEqual(self.page.locator(".by-module:visible [open] > [open]").count(), 1)

    def test_planted_text_is_shown_and_does_not_run(self):
        self.open(*MOCK_CARD, "--batch-sizes", "8,77", "--vary", f"optimizer.name={IMAGE}.SGD,{SCRIPT}.Adam")
        self.assertIn(f"CUDA: {IMAGE}", self.page.inner_text("dl"))
        self.assertEqual(self.page.locator("pre").first.inner_text().strip(), self.environment["LAST_WORDS"])
        self.assertEqual(
            self.texts(".legend li")[1:3], [f"optimizer.name={IMAGE}.SGD", f"optimizer.name={SCRIPT}.Adam"]
        )

    def test_planted_names_in_a_script_are_shown_and_do_not_run(self):
        shutil.copy(HERE / "planted.py", self.folder / f"{IMAGE}.py")
        words = ["--", os.environ.get("PYTHON", "python3"), f"{IMAGE}.py", IMAGE, SCRIPT]
        self.open("profile", "--device", "cpu", "--logs", "logs", words=words)
        self.assertLessEqual({IMAGE, SCRIPT, f"{IMAGE}.py:16"}, set(self.texts(".by-kind summary > span")))

    def test_the_policy_stops_a_script_that_got_in(self):
        page = self.write("report.html", ["gpus"], ())
        page.write_text(page.read_text().replace("<main>", "<main><script>document.body.remove()</script>"))
        self.page.goto(page.as_uri())
        self.assertIn("a100-40gb", self.texts("td"))
        self.assertRegex(self.surprises.pop(), "Content Security Policy")
        self.page.goto("about:blank")

    def test_pages_fit_a_phone_and_follow_the_dark_theme(self):
        self.page.set_viewport_size({"width": 360, "height": 700})
        for flags in [[*MOCK_CARD, "--find-max"], ["profile", "--gpu", "t4"]]:
            self.open(*flags)
            self.page.evaluate("document.querySelectorAll('.by-kind details').forEach(it => it.open = true)")
            self.assertEqual(self.page.evaluate("document.documentElement.scrollWidth"), 360)
        for scheme in ["light", "dark"]:
            self.page.emulate_media(color_scheme=scheme)
            colour = self.page.evaluate("getComputedStyle(document.body).backgroundColor")
            self.assertEqual(int(re.findall(r"\d+", colour)[0]) < 128, scheme == "dark")
