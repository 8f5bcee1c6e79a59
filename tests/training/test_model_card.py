"""model/README.md."""

import yaml
from huggingface_hub import ModelCard

import bert_engine
from tests.tasks.conftest import bert, model_of  # noqa: F401
from tests.tasks.toys import Run, labelled, write
from tests.training.runs import serve_as_hub

NAMES = {"sport": "<b>a: b</b>", "news": "=1+1 $x$", "art": "``` ---"}


def test_the_card_has_the_source_labels_scores_and_recipe_and_nothing_private(bert, tmp_path, monkeypatch):  # noqa: F811
    rows = [row | {"label": NAMES[row["label"]]} for row in labelled(60)]
    serve_as_hub(monkeypatch, bert, tmp_path / "fetched")
    for source in ("someone/encoder", bert):
        run = Run("classify", source, write(tmp_path / "secret.csv", rows), tmp_path / str(source == bert), {})
        result = bert_engine.train("classify", run.settings)
        card, text = ModelCard.load(result.model / "README.md"), (result.model / "README.md").read_text()
        assert (card.data.base_model, card.data.pipeline_tag) == (
            None if source == bert else source,
            "text-classification",
        )
        scores = {one.metric_type: one.metric_value for one in card.data.eval_results}
        assert scores["macro_f1"] == round(result.metrics["valid_macro_f1"], 4)
        labels, _, recipe = (yaml.safe_load(block.split("\n```")[0]) for block in text.split("```yaml\n")[1:])
        assert sorted(labels.values()) == sorted(NAMES.values()) and recipe["engine.optimizer.lr"] == 5e-3
        assert not any(word in text for word in (tmp_path.name, bert.name, "secret", *(row["text"] for row in rows)))


def test_a_card_is_rewritten_by_a_longer_run_unless_it_was_edited(new_run):
    card = new_run().finish().output / "model/README.md"
    new_run().finish(**{"train.steps": 7})
    assert "train.steps: 7" in card.read_text()
    card.write_text(edited := card.read_text().replace("# A model", "# Our model"))
    new_run().finish(**{"train.steps": 8})
    assert card.read_text() == edited
