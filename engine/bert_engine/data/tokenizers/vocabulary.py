"""Trains a vocabulary that has a token for each character of a corpus, on a bounded sample of it."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from bert_engine.data.config import VocabType
from bert_engine.data.files import Text
from bert_engine.data.tokenizers.fast.known import BYTE_LEVEL_WORD, LONG_RUN
from bert_engine.data.tokenizers.tokenizer import Tokenizer
from bert_engine.support.errors import UserError

SAMPLE_CHARS = 50_000_000
_SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
_SPECIAL |= {"mask_token": "[MASK]"}
_RARE_LETTER = 2_000_000  # A letter that is rarer than one in so many does not take the place of a word.
_BLOCK_CHARS = 1 << 20


def train_tokenizer(texts: Sequence[Text], size: int, kind: VocabType = "uncased") -> Tokenizer:
    """Returns a tokenizer of `size` tokens, or of fewer if the text has too few words."""
    from transformers import PreTrainedTokenizerFast

    counts = _count_characters(_all(texts))
    sample = _sample(_all(texts), counts.total())
    backend = _train_bpe(sample, size) if kind == "bpe" else _train_wordpiece(sample, counts, size, kind == "uncased")
    mask = tokenizers.AddedToken(_SPECIAL["mask_token"], lstrip=kind == "bpe", normalized=False, special=True)
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    roles: dict[str, Any] = _SPECIAL | {"mask_token": mask}
    wrapped = PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs, **roles)
    return Tokenizer.from_transformers(wrapped, "trained on data.train")


def _train_bpe(sample: Iterable[str], size: int) -> tokenizers.Tokenizer:
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if size < (least := len(alphabet) + len(_SPECIAL)):
        raise UserError(f"data.vocab_size must be at least {least} for data.vocab_type bpe, to hold every byte")
    backend = tokenizers.Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([_split_at(BYTE_LEVEL_WORD), to_bytes])
    backend.decoder = decoders.ByteLevel()
    special = list(_SPECIAL.values())
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(sample, trainer)
    return backend


def _train_wordpiece(sample: Iterable[str], counts: Counter[str], size: int, lowercase: bool) -> tokenizers.Tokenizer:
    backend = _wordpiece({}, lowercase)
    letters, inner_letters = _alphabet(backend, counts, room=size - len(_SPECIAL))
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        # The trainer breaks ties by id, and numbers letters in the order of a hash map. Numbering them first, which
        # only special tokens can be, makes the result repeat.
        special_tokens=[*_SPECIAL.values(), *letters, *inner_letters],
        initial_alphabet=letters,
        limit_alphabet=len(letters),
        show_progress=False,
    )
    backend.train_from_iterator(sample, trainer)
    learned = backend.get_vocab(with_added_tokens=False)
    return _wordpiece({token: index for token, index in learned.items() if index < size}, lowercase)


def _wordpiece(vocabulary: dict[str, int], lowercase: bool) -> tokenizers.Tokenizer:
    """Returns a backend like BERT's, except that it keeps marks and joiners, and takes words of any length."""
    model = models.WordPiece(vocabulary, unk_token=_SPECIAL["unk_token"], max_input_chars_per_word=1000)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.BertNormalizer(clean_text=False, strip_accents=False, lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.Sequence([_split_at(LONG_RUN), pre_tokenizers.BertPreTokenizer()])
    backend.decoder = decoders.WordPiece(cleanup=False)
    return backend


def _split_at(pattern: str) -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def _alphabet(backend: Any, typed: Counter[str], room: int) -> tuple[list[str], list[str]]:
    """Returns the commonest letters that fit in `room` tokens, and the ## forms of those that can be inside a word."""

    def words(text: str) -> list[str]:
        return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(text))]

    counts: Counter[str] = Counter()
    for character, count in typed.items():
        for letter in "".join(words(character)):
            counts[letter] += count
    letters: list[str] = []
    inner: list[str] = []
    total = counts.total()
    for letter in sorted(counts, key=lambda letter: (-counts[letter], letter)):
        joins = len(words(f"a{letter}")) == 1
        if len(letters) + len(inner) + 1 + joins > (room if counts[letter] * _RARE_LETTER >= total else room // 2):
            break
        letters.append(letter)
        inner += [f"##{letter}"] * joins
    return letters, inner


def _all(texts: Sequence[Text]) -> Iterator[str]:
    return (chunk.text for text in texts for chunk in text.chunks())


def _count_characters(chunks: Iterable[str]) -> Counter[str]:
    counts, size = np.zeros(0x110000, dtype=np.int64), 0
    block: list[str] = []

    def count() -> None:
        found = np.bincount(np.frombuffer("".join(block).encode("utf-32-le"), dtype="<u4"))
        counts[: len(found)] += found
        block.clear()

    for chunk in chunks:
        block.append(chunk)
        if (size := size + len(chunk)) >= _BLOCK_CHARS:
            count()
            size = 0
    count()
    return Counter({chr(code): int(counts[code]) for code in np.flatnonzero(counts).tolist()})


def _sample(chunks: Iterable[str], total: int) -> Iterator[str]:
    """Takes chunks evenly from all the text. A random offset keeps it from following a period of the text."""
    chance, seen, taken = random.Random(0), 0, 0
    for chunk in chunks:
        seen += len(chunk)
        if total <= SAMPLE_CHARS or taken + chance.random() * len(chunk) < seen * SAMPLE_CHARS / total:
            yield chunk[: SAMPLE_CHARS - taken]
            taken = min(taken + len(chunk), SAMPLE_CHARS)
