"""A model of sentence-transformers gives what that library gives, or is refused by the name of what we lack."""

import json
import shutil

import numpy as np
import pytest
import torch

import bert_engine
from tests.tasks.search.toys import cross_encoder, edit, judged_pairs, sentence_transformer, with_recipe
from tests.tasks.toys import WORDS, evaluate, paired, predict, refusal, write

CPU = {"engine.device": "cpu"}
TEXTS = ["ba", " ".join(WORDS[:7]), " ".join(WORDS)]
PAIRS = [(query, document) for query in TEXTS for document in TEXTS]
ENCODER, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"


def list_modules(folder, *kinds):
    types = [kind if "." in kind else f"sentence_transformers.models.{kind}" for kind in kinds]
    paths = ["", *(f"{place}_{kind.rpartition('.')[2]}" for place, kind in enumerate(kinds[1:], 1))]
    listed = [{"path": path, "type": kind} for path, kind in zip(paths, types, strict=True)]
    (folder / "modules.json").write_text(json.dumps(listed))


@pytest.mark.parametrize(
    ("kinds", "named"),
    [
        (("Transformer", "Dense"), "Transformer, Dense"),
        (("Transformer", "pylate.models.Dense.Dense"), "pylate.models.Dense.Dense"),
        (("MLMTransformer", "SpladePooling"), "MLMTransformer"),
        (("Transformer", "Pooling", "LSTM"), "LSTM"),
        (("custom_st.Transformer", "Pooling"), "custom_st.Transformer"),
        (("Transformer",), "no Pooling"),
    ],
)
def test_modules_that_we_lack_are_refused_by_name(bert, new_run, tmp_path, capsys, kinds, named):
    list_modules(source := shutil.copytree(bert, tmp_path / "source"), *kinds)
    assert named in refusal(capsys, "evaluate", source, write(tmp_path / "a.csv", paired(4)))
    assert named in new_run("embed", model=source).refusal(capsys)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        (ENCODER, "query_expansion", {"length": 8}),
        (ENCODER, "processing_kwargs", {"text": {"add_special_tokens": False}}),
        (ENCODER, "tokenizer_args", {"truncation_side": "left"}),
        (ENCODER, "of_next_year", 1),
        (MODEL, "similarity_fn_name", "maxsim"),
        (MODEL, "model_type", "SparseEncoder"),
        (MODEL, "of_next_year", 1),
        ("1_Pooling/config.json", "pooling_mode_of_next_year", True),
    ],
)
def test_settings_that_we_lack_are_refused_by_name(embedder, tmp_path, file, key, value):
    edit((source := shutil.copytree(embedder, tmp_path / "source")) / file, **{key: value})
    with pytest.raises(ValueError, match=f"{key}="):
        bert_engine.load(source, CPU).encode(TEXTS)


@pytest.mark.parametrize(
    "encoder",
    [
        {"query_length": 6, "document_length": 10},
        {"query_length": 6, "processing_kwargs": {"text": {"max_length": 9, "padding": True}}},
    ],
)
def test_the_lengths_of_queries_and_documents_are_honoured_and_exported(embedder, new_run, tmp_path, encoder):
    edit((source := shutil.copytree(embedder, tmp_path / "source")) / ENCODER, **encoder)
    theirs, exported = sentence_transformer(source), new_run("embed", model=source, **{"engine.optimizer.lr": 0})
    after = sentence_transformer(exported.finish().model)
    for prompt, method in ((None, "encode"), ("query", "encode_query"), ("document", "encode_document")):
        expected = getattr(theirs, method)(TEXTS)
        np.testing.assert_allclose(bert_engine.load(source, CPU).encode(TEXTS, prompt), expected, atol=1e-5)
        np.testing.assert_allclose(getattr(after, method)(TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize(
    "model", [{"truncate_dim": 3}, {"similarity_fn_name": "dot"}, {"similarity_fn_name": "manhattan"}]
)
def test_evaluate_ranks_by_the_models_own_dimensions_and_similarity(embedder, tmp_path, capsys, model):
    edit((source := shutil.copytree(embedder, tmp_path / "source")) / MODEL, **model)
    rows, theirs = paired(40), sentence_transformer(source)
    queries, documents = ([row[key] for row in rows] for key in ("anchor", "positive"))
    scores = theirs.similarity(theirs.encode_query(queries), theirs.encode_document(documents))
    expected = (1 / (scores >= scores.diagonal()[:, None]).sum(1)).mean().item()
    assert evaluate(capsys, source, write(tmp_path / "a.csv", rows))["mrr"] == pytest.approx(expected, abs=1e-4)


def test_a_prompt_given_to_predict_has_its_effect_or_is_an_error(embedder, tmp_path, capsys):
    file, given = write(tmp_path / "a.csv", [{"text": "ba"}]), "task.query_prompt='da '"
    command = ("predict", embedder, file, "--output", tmp_path / "out.jsonl", given)
    assert "add task.prompt_name=query" in refusal(capsys, *command)
    assert "task.query_prompt has no effect" in refusal(capsys, *command, "task.prompt_name=document")
    (ours,) = predict(embedder, file, given, "task.prompt_name=query")
    assert ours["embedding"] == pytest.approx(sentence_transformer(embedder).encode("da ba"), abs=1e-5)


@pytest.mark.parametrize(
    ("model", "query", "document"),
    [
        ({"prompts": {"query": "query: ", "passage": "passage: "}}, "query: ", "passage: "),
        ({"prompts": {"any": "a "}, "default_prompt_name": "any"}, "a ", "a "),
    ],
)
def test_an_export_gives_queries_and_documents_the_prompts_that_it_trained_with(
    bert, new_run, tmp_path, model, query, document
):
    after = sentence_transformer(new_run("embed", model=with_recipe(bert, tmp_path / "source", **model)).finish().model)
    np.testing.assert_array_equal(after.encode_query("ba"), after.encode(f"{query}ba", prompt=""))
    np.testing.assert_array_equal(after.encode_document("ba"), after.encode(f"{document}ba", prompt=""))


@pytest.mark.parametrize("source", ["bert", "embedder"])
def test_the_pooling_file_has_the_keys_of_text_embeddings_inference(new_run, request, source):
    run = new_run("embed", model=request.getfixturevalue(source)).finish()
    needed = {"word_embedding_dimension": 32, "pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    assert needed.items() <= json.loads((run.model / "1_Pooling/config.json").read_text()).items()


def save_modular(bert, folder, outputs=1, **model):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.sentence_transformer import modules

    parts = [modules.Transformer(str(bert)), modules.Pooling(32, "mean", include_prompt=False), modules.Dense(32, 8)]
    parts += [modules.LayerNorm(8), modules.Dense(8, outputs, activation_function=None, module_output_name="scores")]
    torch.nn.init.normal_(parts[3].norm.weight)
    CrossEncoder(modules=parts, device="cpu", **model).save(str(folder), create_model_card=False)
    return folder


@pytest.mark.parametrize(
    "content", [b"", b"no weights", b"hello", b"PK\x03\x04", b"\x80\x02}q\x00(X\x02\0\0\0\xff\xff"]
)
@pytest.mark.parametrize("module", [".", "2_Dense"])
def test_damaged_weights_are_named(bert, tmp_path, module, content):
    folder = with_recipe(bert, tmp_path, dense=True) / module
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(content)
    with pytest.raises(ValueError, match=f"cannot read the weights in {folder}/pytorch_model.bin"):
        bert_engine.load(tmp_path, CPU)


PROMPTED = {"prompts": {"any": "query: "}, "default_prompt_name": "any"}


@pytest.mark.parametrize("modular", [False, True])
@pytest.mark.parametrize("model", [{}, {"activation_fn": torch.nn.Tanh(), **PROMPTED}])
def test_a_cross_encoder_scores_and_trains_as_its_files_say(bert, reranker, new_run, tmp_path, modular, model):
    source = tmp_path / "source"
    save_modular(bert, source, **model) if modular else cross_encoder(reranker, **model).save(str(source))
    run = new_run("rerank", judged_pairs(20), model=source, **{"train.keep_best": False}).finish()
    before, after = (cross_encoder(folder).predict(PAIRS) for folder in (source, run.model))
    assert not np.allclose(before, after, atol=1e-3)
    for folder, expected in ((source, before), (run.model, after)):
        ours = bert_engine.load(folder, CPU).predict(PAIRS)
        assert [one["score"] for one in ours] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "saved",
    [
        {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Sigmoid", "version": "4.1.0"}},
    ],
)
def test_a_cross_encoder_of_an_earlier_version_needs_both_texts_and_has_its_activation(
    reranker, tmp_path, capsys, saved
):
    edit((source := shutil.copytree(reranker, tmp_path / "source")) / "config.json", **saved)
    rows = [{"query": query, "passage": passage} for query, passage in PAIRS]
    ours = predict(source, write(tmp_path / "a.jsonl", rows))
    assert [one["score"] for one in ours] == pytest.approx(cross_encoder(source).predict(PAIRS), abs=1e-5)
    for half in ({"query": "ba"}, {"query": "ba", "passage": None}):
        file = write(tmp_path / "b.jsonl", [*rows[:2], half])
        assert "b.jsonl, line 3" in refusal(capsys, "predict", source, file, "--output", tmp_path / "out.jsonl")
    columns = "data.text_column=query", "data.pair_column=passage"
    scores = evaluate(capsys, source, write(tmp_path / "judged.csv", judged_pairs(9)), *columns)
    assert scores.keys() >= {"loss", "pearson", "spearman", "mse", "ndcg_at_10"}


def test_a_cross_encoder_of_several_classes_takes_pairs(bert, model_of, tmp_path, capsys):
    cross_encoder(model_of("Bert", "ForSequenceClassification", ("a", "b", "c"))).save(str(plain := tmp_path / "plain"))
    ours = [list(one["probabilities"].values()) for one in bert_engine.load(plain, CPU).predict(PAIRS)]
    np.testing.assert_allclose(ours, cross_encoder(plain).predict(PAIRS, apply_softmax=True), atol=1e-5)
    single = write(tmp_path / "a.csv", [{"text": "ba"}])
    assert "data.pair_column" in refusal(capsys, "predict", plain, single, "--output", tmp_path / "out.jsonl")
    modular = save_modular(bert, tmp_path / "modular", outputs=3, **PROMPTED)
    ours = [one["scores"] for one in bert_engine.load(modular, CPU).predict(PAIRS)]
    np.testing.assert_allclose(ours, cross_encoder(modular).predict(PAIRS), atol=1e-5)


def test_a_cross_encoder_of_another_family_reranks_through_transformers(bert, tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 16}
    config = transformers.RoFormerConfig(vocab_size=100, num_labels=1, initializer_range=0.5, **sizes)
    transformers.RoFormerForSequenceClassification(config).save_pretrained(tmp_path / "plain")
    transformers.AutoTokenizer.from_pretrained(bert).save_pretrained(tmp_path / "plain")
    (theirs := cross_encoder(tmp_path / "plain", **PROMPTED)).save(str(tmp_path / "saved"))
    ours = bert_engine.load(tmp_path / "saved", CPU).predict(PAIRS)
    assert [one["score"] for one in ours] == pytest.approx(theirs.predict(PAIRS), abs=1e-5)


@pytest.mark.hub
@pytest.mark.slow
def test_a_published_cross_encoder_gives_its_scores():
    name, pairs = (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        [("Who wrote Emma?", "Jane Austen did. " * n) for n in (1, 200)],
    )
    ours = bert_engine.load(name, CPU).predict(pairs)
    assert [one["score"] for one in ours] == pytest.approx(cross_encoder(name).predict(pairs), abs=1e-4)
