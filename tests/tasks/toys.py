"""Tiny models with real tokenizers, and data whose answers follow from a rule."""

import csv
import json
import random
import re

import tokenizers
import torch
import transformers

from bert_engine.cli import main
from bert_engine.config.files import parse_overrides
from bert_engine.data.files import File
from bert_engine.data.tokenizers import load_tokenizer
from bert_engine.tasks import load_config, task_named
from bert_engine.tasks.base import SourceModel
from tests.models.families import tiny
from tests.training.runs import WORDS
from tests.training.runs import Run as Pretraining

TOPICS = {"sport": WORDS[:8], "news": WORDS[8:16], "art": WORDS[16:24]}
FILLERS = WORDS[24:]
LIMIT = 40  # tokens that the models take


def wordpiece():
    pieces = [*WORDS, *(f"##{word}" for word in WORDS), *".,#:[]", "a", "query", "passage", "sep"]
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces]
    return transformers.BertTokenizer(vocab={name: index for index, name in enumerate(names)})


def bpe():
    """A word is one token after a space, and two without."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [*(("Ġ", first) for first in sorted({word[0] for word in WORDS})), *((f"Ġ{w[0]}", w[1]) for w in WORDS)]
    names = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *letters, *map("".join, merges)]
    return transformers.RobertaTokenizer(vocab={name: index for index, name in enumerate(names)}, merges=merges)


def unigram():
    pieces = ["▁", *WORDS, *(f"▁{word}" for word in WORDS), *".,a"]
    names = [(name, 0.0) for name in ("<s>", "<pad>", "</s>", "<unk>")]
    return transformers.XLMRobertaTokenizer(vocab=[*names, *((piece, -1.0) for piece in pieces), ("<mask>", 0.0)])


def sentencepiece():
    pieces = ["▁", *WORDS, *(f"▁{word}" for word in WORDS), *".,a"]
    names = [(name, 0.0) for name in ("[PAD]", "[CLS]", "[SEP]", "[UNK]")]
    return transformers.DebertaV2Tokenizer(vocab=[*names, *((piece, -1.0) for piece in pieces), ("[MASK]", 0.0)])


def decoders_bpe():
    """It adds no token to a text, and pads on the left."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [*(("Ġ", first) for first in sorted({word[0] for word in WORDS})), *((f"Ġ{w[0]}", w[1]) for w in WORDS)]
    merges += [("y", "e"), ("ye", "s"), ("n", "o"), ("Ċ", "Ċ")]
    names = [*letters, *map("".join, merges), "<|endoftext|>"]
    vocabulary, marks = {name: index for index, name in enumerate(names)}, ["<|im_start|>", "<|im_end|>"]
    return transformers.Qwen2Tokenizer(vocab=vocabulary, merges=merges, extra_special_tokens=marks, padding_side="left")


TOKENIZERS = {
    "Roberta": bpe,
    "ModernBert": bpe,
    "XLMRoberta": unigram,
    "DebertaV2": sentencepiece,
    "Qwen3": decoders_bpe,
}


def save_model(folder, family="Bert", head="ForMaskedLM", labels=None, **fields):
    tokenizer = TOKENIZERS.get(family, wordpiece)()
    if family in ("ModernBert", "DistilBert"):
        tokenizer = type(tokenizer).from_pretrained(
            tokenizer.save_pretrained(folder) and folder, model_input_names=["input_ids", "attention_mask"]
        )
    fields |= {"id2label": dict(enumerate(labels))} if labels else {}
    fields |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    fields = {"type_vocab_size": 2} | fields if family == "Gte" else fields
    torch.manual_seed(0)
    model = tiny(family, head, **{"max_position_embeddings": LIMIT + 2 * ("Roberta" in family), **fields})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def text_about(topic, draw, length=None):
    words = [
        *draw.choices(TOPICS[topic], k=3),
        *draw.choices(FILLERS, k=draw.randint(0, 5) if length is None else length),
    ]
    return " ".join(draw.sample(words, len(words)))


def labelled(count, seed=0):
    """Sorted by label."""
    draw = random.Random(seed)
    return [{"text": text_about(topic, draw), "label": topic} for topic in TOPICS for _ in range(count // len(TOPICS))]


def tagged(count, seed=0):
    draw, sentences = random.Random(seed), []
    for _ in range(count):
        pairs = []
        for topic in draw.choices(["sport", "art", None], k=draw.randint(1, 3)):
            if topic:
                words = [draw.choice(TOPICS[topic][:4]), *draw.choices(TOPICS[topic][4:], k=draw.randint(0, 2))]
                pairs += zip(words, [f"B-{topic}", f"I-{topic}", f"I-{topic}"], strict=False)
            pairs += [("".join(draw.choices(FILLERS, k=draw.randint(1, 2))), "O") for _ in range(2)]
        sentences.append({"tokens": [word for word, _ in pairs], "ner_tags": [tag for _, tag in pairs]})
    return sentences


def paired(count, seed=0, negatives=0):
    """A positive has its anchor's words in another order, and one more."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        words = draw.sample(WORDS, draw.randint(3, 6))
        row = {"anchor": " ".join(words), "positive": " ".join([*reversed(words), draw.choice(WORDS)])}
        hard = [" ".join(draw.sample(WORDS, 4)) for _ in range(draw.randint(0, negatives))]
        rows.append(row | {"negatives": hard} if negatives else row)
    return rows


def write(path, rows):
    """In the format of its suffix."""
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".conll":
            for row in rows:
                file.writelines([*map("{}\t{}\n".format, row["tokens"], row["ner_tags"]), "\n"])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def task_of(name, model, trains=True, source=None, **settings):
    """With the lines that it reports in `.said`."""
    config, said = load_config(name, {"data.train": "unused", "data.seq_length": LIMIT, **settings}), []
    tokenizer, source = load_tokenizer(model, masked_lm=False), source or SourceModel("the model")
    task = task_named(name)(config.task, config.data, tokenizer, source, said.append, config.train.batch_size, trains)
    task.said, task.is_new = said, trains
    return task


def read(task, path, content=None):
    """A task that trains takes on what it learns from its first file, and reads later ones as validation sets."""
    if content is not None:
        path.write_bytes(content.encode())
    if not task.is_new:
        return task.read([File(path)])
    learned, examples = task.learn([File(path)])
    vars(task).update(vars(learned), is_new=False)
    return examples


def said(task):
    return "\n".join(task.said)


def remedies(error):
    """Each `key=value` that a message names, as settings."""
    return [
        parse_overrides([one]) for one in re.findall(r"\b(?:data|task|train)\.\w+=(?:\[.*?\]|\".\"|\w+)", str(error))
    ]


class Run(Pretraining):
    def __init__(self, task, model, train, output, settings):
        self.output, self.config = output, task
        usual = {"engine.device": "cpu", "train.log_every": 1, "train.epochs": 1, "engine.optimizer.lr": 5e-3}
        if "train.steps" in settings:
            del usual["train.epochs"]
        self.settings = usual | {"model.init_from": model, "data.train": train, "output": output} | settings

    def arguments(self, command="finetune", **settings):
        return super().arguments(command, **settings)

    @property
    def model(self):
        return self.output / "model"


def evaluate(capsys, model, file, *overrides):
    capsys.readouterr()
    assert main(["evaluate", str(model), str(file), "engine.device=cpu", *overrides]) == 0
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def predict(model, file, *overrides):
    output = file.with_name("answers.jsonl")
    assert main(["predict", str(model), str(file), "--output", str(output), "engine.device=cpu", *overrides]) == 0
    return [json.loads(line) for line in output.read_text().splitlines()]


def refusal(capsys, *arguments):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 1
    return capsys.readouterr().err
