"""The batch of each step, as a function of the seed and the step alone."""

import numpy as np

from bert_engine.data.batches.masking import Masker
from bert_engine.data.batches.packed import BatchShape, PackedBatch, Padded
from bert_engine.data.batches.pairs import PairMaker
from bert_engine.data.batches.randomness import draw, seed_key
from bert_engine.data.batches.rows import RowCutter, rows_per_epoch
from bert_engine.data.config import DataConfig, ReadingConfig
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
        config: ReadingConfig,
        *,
        batch_size: int,
        seed: int,
        next_sentence: bool = False,
    ) -> None:
        self.batch_size, self.seq_length = batch_size, config.seq_length
        order_key, self._mask_key, self._pair_key = draw(seed_key(seed), np.arange(3))[:, None]
        boundaries = Boundaries(tokenizer) if config.whole_word_mask or next_sentence else None
        weights = config.weights if isinstance(config, DataConfig) else None
        self._cutter = RowCutter(store, tokenizer.special, config.seq_length, order_key, weights)
        self._pairs = PairMaker(store, tokenizer.special, boundaries) if boundaries and next_sentence else None
        words = boundaries if config.whole_word_mask else None
        self._masker = Masker(tokenizer, config.seq_length, config.mask_ratio, words)
        self.rows_per_epoch = self._cutter.rows_per_epoch

    @property
    def token_offsets(self) -> np.ndarray:
        """Where each row of a step starts, and where the last one ends."""
        return np.arange(self.batch_size + 1) * self.seq_length

    def shape(self, rows: int) -> BatchShape:
        return BatchShape(rows, rows * self._cutter.max_pieces, rows * self.seq_length, self.seq_length)

    def batch(self, step: int, rows: range | None = None) -> PackedBatch:
        """Some rows of a step's batch, by default all. Steps count from 0.

        Its sequences are pieces of documents, the empty ones last. `masked_positions` ascend, each with its label.
        With pairs, `piece_starts` has each one's cls, and `next_sentence_labels` 0 where B follows A and else 1.
        """
        rows = range(self.batch_size) if rows is None else rows
        if step < 0 or not rows or not 0 <= rows[0] <= rows[-1] < self.batch_size:
            raise ValueError(f"needs a step from 0 on and rows within range({self.batch_size}); got {step} and {rows}")
        numbers = step * self.batch_size + np.arange(rows.start, rows.stop, rows.step)
        cut = self._cutter.cut(numbers)
        pairs = self._pairs.make(cut, draw(self._pair_key, numbers)) if self._pairs else None
        positions, labels = self._masker.mask(cut.ids, draw(self._mask_key, numbers))
        starts = self._cutter.piece_starts(cut)

        shape = self.shape(len(rows))
        masked = -(-len(rows) * self._masker.max_masked // _GEMM_ALIGNMENT) * _GEMM_ALIGNMENT
        piece_of_token = np.repeat(starts, np.diff(starts, append=shape.tokens))
        types = np.zeros(shape.tokens, np.int64)
        tensors = {
            "input_ids": Padded(cut.ids.reshape(-1).astype(np.int64), shape.tokens),
            "position_ids": Padded(np.arange(shape.tokens) - piece_of_token, shape.tokens),
            "token_type_ids": Padded(types, shape.tokens),
            "cu_seqlens": Padded(starts.astype(np.int32), shape.sequences + 1, shape.tokens),
            "masked_positions": Padded(positions.astype(np.int64), masked, 0),
            "labels": Padded(labels.astype(np.int64), masked),
        }
        if pairs is not None:
            types[pairs.second] = 1
            own_piece = piece_of_token[pairs.starts] == pairs.starts
            tensors["piece_starts"] = Padded(pairs.starts[own_piece].astype(np.int64), shape.sequences, 0)
            tensors["next_sentence_labels"] = Padded(pairs.labels[own_piece].astype(np.int64), shape.sequences)
            tensors["loss_weights"] = Padded(np.ones(2, np.float32), 2)  # of the words, and of the pairs
        return PackedBatch.of(tensors, shape, shape.tokens - int(np.count_nonzero(cut.filler)))


def validation_batches(
    store: TokenStore, tokenizer: Tokenizer, config: ReadingConfig, *, next_sentence: bool = False
) -> Batches:
    """Batches whose step 0 is the validation set: the whole store, or a fixed sample of a large one."""
    rows = min(rows_per_epoch(store, config.seq_length), MAX_VALIDATION_TOKENS // config.seq_length)
    ratio = config.valid_mask_ratio or config.mask_ratio
    config = config.model_copy(update={"mask_ratio": ratio, "weights": None})
    return Batches(store, tokenizer, config, batch_size=rows, seed=_VALIDATION_SEED, next_sentence=next_sentence)
