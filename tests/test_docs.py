"""The docs lead where they say, and their programs run."""

import re
from pathlib import Path

import pytest
import torch

from bert_engine import create_layer, initialize

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    table = prose(PAGES[0]).split("\n## Docs\n")[1]
    assert set(re.findall(r"^\| \[.*?\]\(docs/(\S+)\)", table, re.MULTILINE)) == {p.name for p in PAGES[1:]}


@pytest.mark.parametrize(("page", "result", "shape"), [("layer", "y", (2, 10, 256)), ("ops", "z", (8, 128, 1024))])
def test_the_opening_program_runs(page, result, shape):
    exec(blocks(f"docs/{page}.md", "python")[0], names := {})
    assert names[result].shape == shape and names[result].isfinite().all()


def test_the_modernbert_layer_is_a_config(tmp_path):
    (tmp_path / "layer.yaml").write_text(blocks("docs/layer.md", "yaml")[0])
    assert create_layer(tmp_path / "layer.yaml").inter_w.shape == (2 * 1152, 768)


def test_gradient_caching_gives_the_gradient_of_the_whole_batch():
    def contrastive_loss(outputs):
        return torch.nn.functional.cross_entropy(outputs @ outputs.flip(0).T, torch.arange(len(outputs)))

    model, rows = torch.nn.Linear(4, 4), torch.randn(7, 4)
    loss = contrastive_loss(model(rows))
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters())))
    names = {"trainer": initialize(model, {"device": "cpu"}), "chunks": rows.split(3), **locals(), "torch": torch}
    exec(blocks("docs/engine.md", "python")[1], names)
    report = names["report"].result()
    assert (report.loss, report.gradient_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
