"""`bert_engine.load`."""

import json
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import pytest
import torch
import transformers

import bert_engine
from tests.tasks.toys import evaluate, labelled, paired, predict, tagged, write

CPU = {"engine.device": "cpu"}
ROWS = labelled(21)
TEXTS = [row["text"] for row in ROWS]


def dataset(rows):
    import datasets

    return datasets.Dataset.from_list(rows)


@pytest.mark.parametrize(
    "inputs",
    [
        lambda file: TEXTS,
        lambda file: iter(TEXTS),
        lambda file: np.array(TEXTS),
        lambda file: ROWS,
        lambda file: {"text": TEXTS},
        lambda file: pandas.DataFrame(ROWS, index=range(50, 29, -1)),
        lambda file: pandas.DataFrame(ROWS).to_dict(),
        lambda file: pandas.Series(TEXTS),
        lambda file: pandas.DataFrame(ROWS).itertuples(),
        lambda file: pandas.DataFrame(ROWS).itertuples(index=False),
        lambda file: [row for _, row in pandas.DataFrame(ROWS).iterrows()],
        lambda file: dataset(ROWS),
        lambda file: dataset(ROWS)["text"],
        lambda file: file,
    ],
)
def test_every_form_of_input_gives_the_lines_of_the_command(classifier, tmp_path, small_chunks, inputs):
    file = write(tmp_path / "a.csv", ROWS)
    assert bert_engine.load(classifier, CPU).predict(inputs(file)) == predict(classifier, file)


def test_texts_pairs_and_empty_cells_give_what_pipeline_does(classifier):
    model, pipeline = bert_engine.load(classifier, CPU), transformers.pipeline("text-classification", str(classifier))
    pairs = list(zip(TEXTS, reversed(TEXTS), strict=True))
    for ours, theirs in [
        (TEXTS, TEXTS),
        (pairs, [{"text": first, "text_pair": second} for first, second in pairs]),
        ([None, float("nan"), pandas.NA], [""] * 3),
    ]:
        expected = [(one["label"], pytest.approx(one["score"], abs=1e-5)) for one in pipeline(theirs)]
        assert [(one["label"], one["score"]) for one in model.predict(ours)] == expected
    assert model.predict(TEXTS[0]) == model.predict(TEXTS[:1])[0] and model.predict([]) == []


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["ba", 7], "item 1 of the input must be a text"),
        (["ba", ("ba", "be")], "equally many texts"),
        ([("ba", "be", "bi")], "got 3 texts"),
        (None, "must be a list of texts"),
        (np.array("ba"), "must be a list of texts"),
        ([{"text": "ba"}, "be"], "item 1 of the input must be a dict"),
        ({}, "each must be a list"),
        ({"text": "ba"}, "put a single row into a list"),
        (pandas.DataFrame(ROWS).iloc[0], "put a single row into a list"),
        (next(pandas.DataFrame(ROWS).itertuples(index=False)), "put a single row into a list"),
        ({"text": {0: "ba", 1: "be"}, "id": {1: "b", 0: "a"}}, "differ in their index"),
        (pandas.DataFrame({"body": ["ba"]}), "no column 'text'"),
    ],
)
def test_bad_input_is_named(classifier, inputs, message):
    with pytest.raises(ValueError, match=message):
        bert_engine.load(classifier, CPU).predict(inputs)


def test_dicts_may_have_empty_cells_and_columns_of_any_types(classifier):
    model = bert_engine.load(classifier, CPU)
    rows = [{"text": "ba", "id": 1, "hash": 2**70}, {"text": float("nan"), "id": "a"}, {"text": "be \ud83d"}]
    assert model.predict(rows) == model.predict(["ba", "", "be ?"])
    assert model.predict(pandas.DataFrame(rows, dtype=object)) == model.predict(rows)
    assert model.predict(rows[:2]) == model.predict(["ba", ""])


def test_evaluate_takes_a_dict_of_columns_and_names_bad_arguments(classifier):
    model = bert_engine.load(classifier, CPU)
    assert model.evaluate({key: [row[key] for row in ROWS] for key in ROWS[0]}) == model.evaluate(ROWS)
    with pytest.raises(ValueError, match="no examples"):
        model.evaluate([])
    with pytest.raises(ValueError, match="must name their cells"):
        model.evaluate([("ba", "art")])
    with pytest.raises(ValueError, match="the labels a column of the data"):
        model.evaluate(TEXTS, ["art"] * len(TEXTS))
    with pytest.raises(ValueError, match="is a stream"):
        model.evaluate(dataset(ROWS).to_iterable_dataset())
    with pytest.raises(ValueError, match="has a transform"):
        model.evaluate(dataset(ROWS).with_transform(lambda batch: batch | {"text": ["ba"] * len(batch["text"])}))
    with pytest.raises(ValueError, match="must be a mapping"):
        bert_engine.load(classifier, "cpu")


def test_a_table_keeps_its_columns_also_one_that_is_called_like_an_answer(classifier):
    model = bert_engine.load(classifier, CPU | {"data.keep_columns": ["id", "label"]})
    (answer,) = model.predict(pandas.DataFrame({"id": ["007"], "text": ["ba"], "label": ["mine"]}))
    assert answer == {"id": "007", "input_label": "mine", **model.predict("ba")}


def test_a_pickle_gives_the_same_model_or_none(classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(classifier, "mine")
    model = bert_engine.load("mine", CPU | {"task.labels": ["x", "y", "z"]})
    monkeypatch.chdir("/")
    pickled = pickle.dumps(model)
    assert pickle.loads(pickled).predict(TEXTS) == model.predict(TEXTS)
    weights = bytearray((tmp_path / "mine/model.safetensors").read_bytes())
    weights[-1] ^= 1
    (tmp_path / "mine/model.safetensors").write_bytes(weights)
    with pytest.raises(ValueError, match="another model than the one that was pickled"):
        pickle.loads(pickled)
    with pytest.raises(ValueError, match="has changed since it was loaded"):
        pickle.dumps(model)


IN_WORKERS = """
import sys, bert_engine, datasets, torch
torch.set_num_threads(2)
model, texts = bert_engine.load(sys.argv[1], {"engine.device": "cpu"}), sys.argv[2:] * 20
expected = [one["label"] for one in model.predict(texts)]
label = lambda batch: {"label": [one["label"] for one in model.predict(batch)]}
assert list(datasets.Dataset.from_dict({"text": texts}).map(label, batched=True, num_proc=2)["label"]) == expected
"""


@pytest.mark.slow
def test_forked_workers_predict_after_their_parent_has(classifier):
    subprocess.run([sys.executable, "-c", IN_WORKERS, classifier, *TEXTS], check=True, timeout=120)


def test_a_tagger_takes_texts_and_lists_of_words(model_of):
    model = bert_engine.load(model_of("Bert", "ForTokenClassification", ("O", "B-art", "I-art")), CPU)
    words, text = model.predict([["ba", "be", "ka"], "ba be ka"])
    assert len(words.pop("tags")) == 3 and words == text


def test_masks_are_filled_as_by_pipeline(bert):
    theirs = transformers.pipeline("fill-mask", str(bert))("ba [MASK] bi")
    (ours,) = bert_engine.load(bert, CPU).predict("ba [MASK] bi")["masks"]
    assert [one["score"] for one in ours] == pytest.approx([one["score"] for one in theirs], abs=1e-5)


def test_encode_gives_the_vectors_of_sentence_transformers_under_each_prompt(new_run, classifier):
    from sentence_transformers import SentenceTransformer

    run = new_run("embed", **{"task.query_prompt": '"query: "', "task.document_prompt": '"passage: "'}).finish()
    ours, theirs = bert_engine.load(run.output, CPU), SentenceTransformer(str(run.model), device="cpu")
    for prompt in (None, "query", "document"):
        expected = theirs.encode(TEXTS, prompt_name=prompt)
        np.testing.assert_allclose(ours.encode(TEXTS, prompt=prompt), expected, atol=1e-5, strict=True)
    assert (ours.encode("ba").shape, ours.encode([]).shape) == ((32,), (0, 32))
    with pytest.raises(ValueError, match="query, document"):
        ours.encode(TEXTS, prompt="question")
    with pytest.raises(ValueError, match="call predict"):
        bert_engine.load(classifier, CPU).encode(TEXTS)


def test_evaluate_gives_the_metrics_of_the_command(classifier, tmp_path, capsys):
    file, model = write(tmp_path / "a.csv", ROWS), bert_engine.load(classifier, CPU)
    expected = evaluate(capsys, classifier, file)
    for data in (str(file), file, ROWS, pandas.DataFrame(ROWS), dataset(ROWS)):
        assert model.evaluate(data) == expected


def test_threads_get_the_answers_that_each_gets_alone(classifier, device):
    model = bert_engine.load(classifier, {"engine.device": device})
    calls = [TEXTS[start : start + count] for start in range(12) for count in (1, 3, 9)] * 3
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(model.predict, calls)) == list(map(model.predict, calls))


@pytest.mark.parametrize(
    ("task", "rows", "keys"),
    [
        ("classify", [{"q": row["text"], "a": row["text"][::-1], "y": [row["label"], "x"]} for row in ROWS * 3],
         {"data.text_column": "q", "data.pair_column": "a", "data.label_column": "y", "task.threshold": 0.3}),
        ("tag", tagged(40), {"data.seq_length": 8}),
        ("embed", paired(40), {"task.scale": 5, "train.batch_size": 8}),
    ],
)  # fmt: skip
def test_a_copy_of_the_model_predicts_and_scores_as_its_run(new_run, tmp_path, task, rows, keys):
    run = new_run(task, rows, **keys).finish()
    copy, file = shutil.copytree(run.model, tmp_path / "copy"), run.settings["data.train"]
    ours, alone = bert_engine.load(run.output, CPU), bert_engine.load(copy, CPU)
    assert alone.predict(file) == ours.predict(file) and alone.evaluate(file) == ours.evaluate(file)
    assert keys.items() <= json.loads((copy / "bert_engine.json").read_text())["keys"].items()
    if task == "classify":
        with pytest.raises(ValueError, match="takes a pair"):
            alone.predict(["ba"])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Bert", "ModernBert", "MPNet"])
@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification", "Model"])
def test_a_gpu_replays_short_calls_with_the_results_of_the_cpu(model_of, family, head):
    folder = model_of(family, head, ("O", "B-art", "I-art"))
    on_gpu, on_cpu = (
        bert_engine.load(folder, {"engine.device": d, "engine.precision": "fp32"}) for d in ("cuda", "cpu")
    )
    for texts in [TEXTS[:4], TEXTS[4:5], [""], TEXTS[:2], TEXTS, TEXTS[5:9], TEXTS[9:10]]:
        examples = on_cpu.task.prepare([[text] for text in texts])
        torch.testing.assert_close(on_gpu.outputs(examples).cpu(), on_cpu.outputs(examples), atol=1e-4, rtol=0)
    assert on_gpu.predictor.model._graphs._recordings


@pytest.mark.parametrize("second", ["text_pair", "hypothesis"])
def test_a_second_text_is_used_or_refused(classifier, second):
    rows = [{"text": "ba", second: "be"}]
    with pytest.raises(ValueError, match=f"the column '{second}' would go unused"):
        bert_engine.load(classifier, CPU).predict(rows)
    for key, same in (("data.pair_column", ("ba", "be")), ("data.ignore_columns", "ba")):
        model = bert_engine.load(classifier, CPU | {key: second})
        assert model.predict(rows) == bert_engine.load(classifier, CPU).predict([same])


def test_labels_and_a_prompt_that_would_be_passed_over_are_refused(classifier, model_of, embedder):
    for model in (classifier, model_of("Bert", "ForTokenClassification", ("O", "B-a", "I-a"))):
        with pytest.raises(ValueError, match=r"task\.labels has no effect unless it has a name for each of the 3"):
            bert_engine.load(model, CPU | {"task.labels": ["x", "y"]})
    with pytest.raises(ValueError, match=r"task\.prompt_name has no effect on scores"):
        bert_engine.load(embedder, CPU | {"task.prompt_name": "query"}).evaluate(paired(4))


def test_an_embedder_is_scored_at_a_given_scale(embedder):
    usual, flat = (bert_engine.load(embedder, CPU | keys).evaluate(paired(4)) for keys in ({}, {"task.scale": 1e-6}))
    assert flat == usual | {"loss": pytest.approx(np.log(4), abs=1e-4)} != usual


def test_a_loaded_model_needs_its_folder_no_more(new_run, embedder, tmp_path):
    regression = new_run("classify", [row | {"label": 2000.5 + n} for n, row in enumerate(ROWS)]).finish().model
    calls = [
        (regression, lambda model: model.predict(["ba"])),
        (embedder, lambda model: model.encode("ba", prompt="query").tolist()),
        (embedder, lambda model: model.encode([{"passage": "ba"}], prompt="document").tolist()),
    ]
    for source, call in calls:
        model = bert_engine.load(folder := shutil.copytree(source, tmp_path / "copy"), CPU)
        shutil.rmtree(folder)
        assert call(model) == call(bert_engine.load(source, CPU))


def test_labels_that_were_renamed_in_the_config_keep_their_new_names(new_run):
    config = new_run("classify", **{"task.labels": "[sport,news,art]"}).finish().model / "config.json"
    config.write_text(config.read_text().replace("sport", "games"))
    assert list(bert_engine.load(config.parent, CPU).predict("ba")["probabilities"]) == ["games", "news", "art"]


@pytest.mark.parametrize(
    ("key", "value", "negatives", "fits"),
    [
        ("task.loss", "in_batch", 0, True),
        ("task.loss", "cosent", 1, True),
        ("task.loss", "in_batch+kl", 1, False),
        ("task.loss", "margin_mse", 0, False),
        ("task.negatives", 1, 2, True),
        ("task.negatives", 1, 0, False),
    ],
)
def test_a_key_of_search_fits_the_rows_or_is_refused(embedder, key, value, negatives, fits):
    model, rows = bert_engine.load(embedder, CPU | {key: value}), paired(6, negatives=negatives)
    if fits:
        assert np.isfinite(model.evaluate(rows)["loss"])
    else:
        with pytest.raises(ValueError, match=key):
            model.evaluate(rows)


def test_a_run_on_single_texts_takes_no_label_for_a_second_text(new_run):
    folder = new_run("classify").finish().model
    with pytest.raises(ValueError, match="was trained on single texts"):
        bert_engine.load(folder, CPU).predict([("ba", "art")])
    assert bert_engine.load(folder, CPU | {"data.pair_column": "second"}).predict([("ba", "be")])


def test_named_tuples_are_read_by_name_in_any_order(new_run):
    model, table = bert_engine.load(new_run("rerank").finish().model, CPU), pandas.DataFrame(paired(4))
    assert model.predict(table[["positive", "anchor"]].itertuples(index=False)) == model.predict(table)


def test_the_splits_that_are_not_scored_are_named(classifier, capsys):
    splits = {"train": pandas.DataFrame(ROWS), "test": pandas.DataFrame(ROWS[:2])}
    assert len(bert_engine.load(classifier, CPU).predict(splits)) == 2
    assert "Not read: the train split" in capsys.readouterr().err
