# ruff: noqa: F811
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from inference import evaluate
from inference.report import diagram
from tests.support.graphs import CASES, declared_case
from tests.support.scored import ODD, SHOPS, ranked, shop, shop_rows, spending, two_labels  # noqa: F401

# The report forbids scripts of its own, so another page frames it and looks in.
PROBE = """<iframe src="report.html" width="375" height="700"></iframe><pre></pre><script>
onload = () => {
  const frame = frames[0], page = frame.document, all = query => [...page.querySelectorAll(query)];
  const inside = (part, whole) => part.left >= whole.left - 1 && part.right <= whole.right + 1;
  document.querySelector("pre").textContent = JSON.stringify({
    title: page.title,
    cells: all("th").map(cell => cell.innerText),
    auc: page.querySelector("[data-metric=auc]").innerText,
    foreign: all("script, img").length + frame.performance.getEntriesByType("resource").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    drawn: all("figure").map(chart =>
      chart.querySelector("g.primary, g.secondary").getBoundingClientRect().width),
    clipped: all("svg text").filter(text =>
      !inside(text.getBoundingClientRect(), text.closest("svg").getBoundingClientRect())).length,
  });
}</script>"""


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += [value for _, value in attributes]

    def handle_data(self, data):
        self.texts.append(data)


def report(folder, target, data="valid.csv", **more):
    found = evaluate(model_dir=folder / "model", data=folder / data, report=target / "report.html", **more)
    page = Page((target / "report.html").read_text(encoding="utf-8"))
    assert not any(re.search(r"\b(nan|inf)\b|https?:", value) for value in page.attributes)
    return found, page


@pytest.mark.slow
def test_chromium_shows_it_on_a_phone_and_names_stay_text(shop, two_labels, tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH; .ci/chromium installs it on Debian")
    found, _ = report(shop, tmp_path, slice_by=[ODD, "price"], baseline=two_labels / "model", min_auc=0.99)
    (tmp_path / "probe.html").write_text(PROBE)
    offline = "background-networking component-update sync quic gpu".split()  # noqa: SIM905
    command = [chromium, "--headless", "--no-first-run", *(f"--disable-{part}" for part in offline)]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    command += ["--allow-file-access-from-files", "--dump-dom", (tmp_path / "probe.html").as_uri()]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(next(text for text in Page(printed).texts if text.startswith("{")))
    assert (seen["title"], seen["auc"]) == ("Evaluation of deepfm", f"{found['auc']:.4f}")
    assert {ODD, SHOPS[2]} <= set(seen["cells"])
    assert (seen["foreign"], seen["overflow"], seen["clipped"]) == (0, 0, 0)
    assert len(seen["drawn"]) == 6
    assert min(seen["drawn"]) > 50


@pytest.mark.parametrize(
    ("name", "data", "texts"),
    [
        ("shop", "valid.csv", ["ROC", "Precision and recall", "Scores", "AUC by step", "FmOrder2", ODD]),
        ("two_labels", "valid.csv", ["Label: bought", "Segments by user, for clicked", "Loss by step"]),
        ("spending", "valid.csv", ["Errors", "Scores and labels", "RMSE by step", "SquaredErrorLoss"]),
        ("ranked", "lists.txt", ["Hit rate", "NDCG at 10", "Hit rate at 10 by step"]),
    ],
)
def test_each_task_has_its_page(name, data, texts, request, tmp_path):
    folder = request.getfixturevalue(name)
    _, page = report(folder, tmp_path, data, slice_by="user", baseline=folder / "model")
    assert {*texts, "within noise", "Unseen values"} <= set(page.texts)
    assert not page.tags & {"script", "img"}


@pytest.mark.parametrize("events", [None, '[1]\n{"event": "train", "step": 1, "loss": NaN}\n{"event": "tr'])
def test_no_events_and_equal_scores_still_make_a_page(shop, tmp_path, events):
    file = shutil.copytree(shop / "model", tmp_path / "model") / "events.jsonl"
    file.write_text(events) if events else file.unlink()
    shop_rows(1, 3).loc[[0, 0]].assign(clicked=[0, 1]).to_csv(tmp_path / "valid.csv")
    found, page = report(tmp_path, tmp_path, slice_by=["clicked", "price"])
    assert found["auc"] == 0.5
    assert {"ROC", "Loss by step"} & set(page.texts) == {"ROC"}


def test_a_failed_evaluation_keeps_the_earlier_report(cli, shop, tmp_path):
    (file := tmp_path / "report.html").write_text("earlier")
    flags = ["--model_dir", shop / "model", "--data", shop / "valid.csv", "--report", file]
    cli("evaluate", *flags, "--group_by", "row").refused("no value has rows of both classes")
    assert ([*tmp_path.iterdir()], file.read_text()) == ([file], "earlier")
    assert cli("evaluate", *flags, "--min_auc", 1).code == 3
    assert "Failed:" in file.read_text()


@pytest.mark.parametrize("name", CASES)
def test_no_two_boxes_of_a_graph_overlap(name):
    model, _ = declared_case(name, 0.5)
    drawn = diagram.diagram(model.graph, model.schema)
    names = {text.text for text in drawn.iter("text")}
    assert {node.layer.type for node in model.graph.nodes} - names <= {"Slice"}
    boxes = [[float(box.get(key)) for key in ("x", "y", "width", "height")] for box in drawn.iter("rect")]
    for number, (x, y, width, height) in enumerate(boxes):
        assert all(x + width < a or a + w < x or y + height < b or b + h < y for a, b, w, h in boxes[:number])
