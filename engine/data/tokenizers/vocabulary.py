"""Trains a WordPiece vocabulary on a bounded sample of a corpus."""

from collections import Counter
from collections.abc import Iterator, Sequence

import tokenizers

from engine.data.files.documents import TextFile, open_file
from engine.data.tokenizers.reading import wordpiece
from engine.data.tokenizers.tokenizer import Tokenizer

SAMPLE_CHARS = 50_000_000
_MAX_LETTERS = 6000  # Enough for Chinese.
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_SETTINGS = {"tokenizer_class": "BertTokenizer", "do_lower_case": True}


def train_tokenizer(files: Sequence[TextFile], size: int) -> Tokenizer:
    """An uncased tokenizer of at most `size` tokens: fewer, where the text has too few words."""
    backend = wordpiece({}, _SETTINGS)
    letters, inner_letters = _alphabet(backend, files, room=size - len(_SPECIAL))
    trainer = tokenizers.trainers.WordPieceTrainer(
        vocab_size=size,
        # The trainer breaks ties by id, and numbers letters in the order of a hash map. Numbering them first, which
        # only special tokens can be, makes the result repeat.
        special_tokens=[*_SPECIAL, *letters, *inner_letters],
        initial_alphabet=letters,
        limit_alphabet=len(letters),
        show_progress=False,
    )
    backend.train_from_iterator(_sample(files), trainer)
    learned = backend.get_vocab(with_added_tokens=False)
    vocabulary = {token: index for token, index in learned.items() if index < size}
    return Tokenizer(wordpiece(vocabulary, _SETTINGS), _SETTINGS, "trained on data.train")


def _alphabet(backend: tokenizers.Tokenizer, files: Sequence[TextFile], room: int) -> tuple[list[str], list[str]]:
    """The commonest letters that fit in `room` tokens, and the ## forms of those that can stand inside a word."""
    typed: Counter[str] = Counter()
    for text in _sample(files):
        typed.update(text)
    counts: Counter[str] = Counter()
    for character, count in typed.items():
        for letter in "".join(backend.normalizer.normalize_str(character).split()):
            counts[letter] += count
    letters: list[str] = []
    inner: list[str] = []
    for letter in sorted(counts, key=lambda letter: (-counts[letter], letter))[:_MAX_LETTERS]:
        joins = len(backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(f"a{letter}"))) == 1
        if len(letters) + len(inner) + 1 + joins > room:
            break
        letters.append(letter)
        inner += [f"##{letter}"] * joins
    return letters, inner


def _sample(files: Sequence[TextFile]) -> Iterator[str]:
    """The start of each file, in equal shares; what a short file leaves goes to the rest."""
    left = SAMPLE_CHARS
    for done, source in enumerate(files):
        floor = left - left // (len(files) - done)
        with open_file(source.path) as file:
            for chunk in source.chunks(file):
                yield chunk.text
                left -= len(chunk.text)
                if left <= floor:
                    break
