"""Made-up text and small tokenizers for the tests of the data path."""

import json
import random
from itertools import pairwise

import tokenizers

WORDS = [
    a + b + c for a in ("ba", "ko", "mi", "tu", "se") for b in ("", "lan", "rit", "mos") for c in ("", "ing", "ex")
]
ROBERTA_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def prose(documents, sentences=(2, 30), seed=0):
    rng = random.Random(seed)

    def sentence():
        return " ".join(rng.choices(WORDS, k=rng.randint(3, 9))) + "."

    return [" ".join(sentence() for _ in range(rng.randint(*sentences))) for _ in range(documents)]


def write(path, documents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n\n".join(documents) + "\n", encoding="utf-8")
    return path


def stored_ids(store):
    """Each document of a store, without its frame."""
    return [store.ids[start + 1 : end - 1].tolist() for start, end in pairwise(store.offsets)]


def stored_texts(corpus, part="train"):
    return [corpus.tokenizer.backend.decode(ids, False) for ids in stored_ids(getattr(corpus, part))]


_TRAINING_TEXT = [*prose(20), " ".join(map(chr, range(33, 127))), "abcdefghijklmnopqrstuvwxyz"]


def _wordpiece():
    tokenizer = tokenizers.BertWordPieceTokenizer()
    tokenizer.train_from_iterator(_TRAINING_TEXT, vocab_size=125, show_progress=False)
    return tokenizer


def _byte_level():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(_TRAINING_TEXT, vocab_size=285, special_tokens=ROBERTA_SPECIALS, show_progress=False)
    tokenizer.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    return tokenizer


def _sentencepiece():
    """As in XLM-R, the special tokens are the best-scoring entries of the model itself."""
    pieces = ["▁", "▁ba", "▁ko", "▁mi", "tu", "se", "lan", "rit", "mos", "ing", "ex", *map(chr, range(33, 127))]
    scores = [(token, 0.0) for token in ROBERTA_SPECIALS] + [(piece, -5.0) for piece in pieces]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(scores, unk_id=3))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.add_special_tokens(ROBERTA_SPECIALS)
    return tokenizer


TRAINERS = {"wordpiece": _wordpiece, "byte_level": _byte_level, "sentencepiece": _sentencepiece}


SCRIPTS = {
    "Latin": "Crème brûlée à São Paulo, İstanbul'da ığüş; Việt Nam có nhiều phở, cafe\u0301. I do not.",
    "Cyrillic": "Мой брат и мои сёстры живут в Йошкар-Оле, її ґанок.",
    "Greek": "Η γλώσσα είναι ωραία, ΟΔΥΣΣΕΥΣ ᾠδή.",  # noqa: RUF001
    "Thai": "ป่าและป้าไปตลาดน้ำภาษาไทยไม่มีช่องว่างระหว่างคำเลยแม้แต่น้อยในประโยคนี้",
    "Devanagari": "हिन्दी में क़िताबें पढ़ना अच्छा है।",
    "Tamil": "தமிழ் ஒரு பழமையான மொழி",
    "Arabic": "مَرْحَبًا بِالْعَالَم، می\u200cخواهم",  # noqa: RUF001
    "Hebrew": "שָׁלוֹם עוֹלָם",
    "Japanese": "東京でパンとがっこうへ行きます。中文没有空格",
    "Korean": "한국어는 아름다운 언어입니다",
    "Signs": "👩\u200d👩\u200d👧 ❤\ufe0f ½ ＡＢ x² ## a##b \ufffd soft\xadhyphen",  # noqa: RUF001
}


def mixed(documents, seed, extras=()):
    """Texts of stretches of every script, between blanks of several kinds or none."""
    rng = random.Random(seed)

    def stretch():
        text = rng.choice([*SCRIPTS.values(), *extras])
        start = 0 if text in extras else rng.randrange(len(text))
        return text[start : start + rng.randint(6, 40)] + rng.choice([" ", " ", " ", "", "\n", "  ", "\t", "\xa0"])

    return [f"{n} {''.join(stretch() for _ in range(rng.randint(1, 12)))}." for n in range(documents)]


def write_records(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path
