"""The batch of each step, as a function of the seed and the step alone."""

import numpy as np
import torch

from bert_engine.data.batches.batch import IGNORED, Batch, Shape
from bert_engine.data.batches.masking import Masker
from bert_engine.data.batches.pairs import PairMaker
from bert_engine.data.batches.randomness import draw, seed_key
from bert_engine.data.batches.rows import RowCutter, rows_per_epoch
from bert_engine.data.config import DataConfig
from bert_engine.data.store.tokens import TokenStore
from bert_engine.data.tokenizers.tokenizer import Tokenizer
from bert_engine.data.tokenizers.words import Boundaries

MAX_VALIDATION_TOKENS = 1 << 20
_VALIDATION_SEED = 2**63 + 1  # Not the run's, so that runs with different seeds can be compared.
_GEMM_ALIGNMENT = 8


class Batches:
    """Each row depends on its own number only, so a step is the same however it is cut into micro-batches."""

    def __init__(
        self,
        store: TokenStore,
        tokenizer: Tokenizer,
        config: DataConfig,
        *,
        batch_size: int,
        seed: int,
        next_sentence: bool = False,
    ) -> None:
        self.batch_size, self.seq_length = batch_size, config.seq_length
        order_key, self._mask_key, self._pair_key = draw(seed_key(seed), np.arange(3))[:, None]
        boundaries = Boundaries(tokenizer) if config.whole_word_mask or next_sentence else None
        self._cutter = RowCutter(store, tokenizer.special, config.seq_length, order_key, config.weights)
        self._pairs = PairMaker(store, tokenizer.special, boundaries) if boundaries and next_sentence else None
        words = boundaries if config.whole_word_mask else None
        self._masker = Masker(tokenizer, config.seq_length, config.mask_ratio, words)
        self.rows_per_epoch = self._cutter.rows_per_epoch

    def shape(self, rows: int) -> Shape:
        masked = -(-rows * self._masker.max_masked // _GEMM_ALIGNMENT) * _GEMM_ALIGNMENT
        return Shape(rows * self.seq_length, rows * self._cutter.max_pieces, masked, self._pairs is not None)

    def batch(self, step: int, rows: range | None = None) -> Batch:
        """Some rows of a step's batch, by default all. Steps count from 0."""
        rows = range(self.batch_size) if rows is None else rows
        if step < 0 or not rows or not 0 <= rows[0] <= rows[-1] < self.batch_size:
            raise ValueError(f"needs a step from 0 on and rows within range({self.batch_size}); got {step} and {rows}")
        numbers = step * self.batch_size + np.arange(rows.start, rows.stop, rows.step)
        cut = self._cutter.cut(numbers)
        pairs = self._pairs.make(cut, draw(self._pair_key, numbers)) if self._pairs else None
        positions, labels = self._masker.mask(cut.ids, draw(self._mask_key, numbers))
        starts = self._cutter.piece_starts(cut)

        shape = self.shape(len(rows))
        sections = shape.sections()
        buffer = np.zeros(sections["cu_seqlens"].stop, dtype=np.int64)
        parts = {name: buffer[section] for name, section in sections.items()}
        _fill(parts["input_ids"], cut.ids.reshape(-1))
        piece_of_token = np.repeat(starts, np.diff(starts, append=shape.tokens))
        _fill(parts["position_ids"], np.arange(shape.tokens) - piece_of_token)
        _fill(parts["cu_seqlens"].view(np.int32), starts, shape.tokens)
        _fill(parts["masked_positions"], positions)
        _fill(parts["labels"], labels, IGNORED)
        pair_count = 0
        if pairs is not None:
            parts["token_type_ids"][pairs.second] = 1
            own_piece = piece_of_token[pairs.starts] == pairs.starts
            _fill(parts["piece_starts"], pairs.starts[own_piece])
            _fill(parts["next_sentence_labels"], pairs.labels[own_piece], IGNORED)
            pair_count = int(own_piece.sum())
        real_tokens = shape.tokens - int(np.count_nonzero(cut.filler))
        return Batch(torch.from_numpy(buffer), shape, self.seq_length, real_tokens, len(labels), pair_count)


def validation_batches(
    store: TokenStore, tokenizer: Tokenizer, config: DataConfig, *, next_sentence: bool = False
) -> Batches:
    """Batches whose step 0 is the validation set: the whole store, or a fixed sample of a large one."""
    rows = min(rows_per_epoch(store, config.seq_length), MAX_VALIDATION_TOKENS // config.seq_length)
    ratio = config.valid_mask_ratio or config.mask_ratio
    config = config.model_copy(update={"mask_ratio": ratio, "weights": None})
    return Batches(store, tokenizer, config, batch_size=rows, seed=_VALIDATION_SEED, next_sentence=next_sentence)


def _fill(target: np.ndarray, values: np.ndarray, padding: int = 0) -> None:
    target[: len(values)] = values
    target[len(values) :] = padding
