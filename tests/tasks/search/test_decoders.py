"""Qwen3 as a reranker, against sentence-transformers."""

import shutil

import pytest
import transformers

import bert_engine
from bert_engine.support.errors import UserError
from tests.models.families import edit_config
from tests.tasks.search.toys import cross_encoder, with_negatives

PAIRS = [(row["query"], row["positive"]) for row in with_negatives(6)] + [("ab", " ".join(["ab cd"] * 200))]
WITH_ROLES = "{% for one in messages %}<|im_start|>{{ one.role }}:{{ one.content | trim }}<|im_end|>{% endfor %}so"
FOR_CHATS = "{% for one in messages if one.role in ('system', 'user') %}{{ one.content }}{% endfor %}"
LORA = {"model.lora.rank": 4}


@pytest.fixture
def decoder(model_of, tmp_path):
    def make(template=None, **fields):
        source = model_of("Qwen3", "ForCausalLM", max_position_embeddings=400, **fields)
        folder = shutil.copytree(source, tmp_path / "decoder")
        if template:
            (folder / "chat_template.jinja").write_text(template)
        return folder

    return make


def scores(folder, **keys):
    return [one["score"] for one in bert_engine.load(folder, {"engine.device": "cpu", **keys}).predict(PAIRS)]


@pytest.mark.parametrize("template", [None, WITH_ROLES], ids=["plain", "chat"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_decoder_scores_by_yes_and_no(decoder, template, tied):
    folder = decoder(template, tie_word_embeddings=tied)
    assert scores(folder, **{"task.name": "rerank"}) == pytest.approx(cross_encoder(folder).predict(PAIRS), abs=1e-5)
    with pytest.raises(UserError, match=r"set task\.name to embed or rerank"):
        scores(folder)


@pytest.mark.parametrize("false_token", [None, 9])
def test_the_modules_name_the_tokens_and_the_instruction(decoder, tmp_path, new_run, false_token):
    model = cross_encoder(decoder(WITH_ROLES), prompts={"query": "find"}, default_prompt_name="query", max_length=90)
    model[1].true_token_id, model[1].false_token_id = 5, false_token
    model.save(str(folder := tmp_path / "saved"))
    assert scores(folder) == pytest.approx(model.predict(PAIRS), abs=1e-5)
    run = new_run("rerank", with_negatives(20), model=folder, **{"train.keep_best": False}).finish()
    assert scores(run.model) == pytest.approx(cross_encoder(run.model).predict(PAIRS), abs=1e-5)
    assert scores(run.model) != pytest.approx(scores(folder), abs=1e-4)


def test_a_template_for_chats_gives_way_to_the_prompt_of_the_model_card(decoder, new_run):
    run = new_run("rerank", with_negatives(20), model=decoder(FOR_CHATS), **LORA, **{"data.seq_length": 400}).finish()
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    text = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a '
        "web search query, retrieve relevant passages that answer the query\n<Query>: {}\n<Document>: {}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    ).format(*PAIRS[0])
    logits = transformers.AutoModelForCausalLM.from_pretrained(run.model)(**tokenizer(text, return_tensors="pt")).logits
    chance = logits[0, -1, tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0].item()
    ours = scores(run.model)
    assert ours[0] == pytest.approx(chance, abs=1e-5)
    assert ours == pytest.approx(cross_encoder(run.model).predict(PAIRS), abs=1e-5)
    assert ours == pytest.approx(scores(run.output / "adapter"), abs=1e-5)


def test_a_length_that_holds_only_the_prompt_is_refused(decoder):
    with pytest.raises(UserError, match=r"data.seq_length must be above \d+, the tokens of the model's prompt"):
        scores(decoder(FOR_CHATS), **{"task.name": "rerank", "data.seq_length": 30})


def test_a_setting_that_is_not_computed_is_named(decoder):
    edit_config(folder := decoder(), rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4})
    with pytest.raises(UserError, match="rope"):
        scores(folder, **{"task.name": "rerank"})
