"""Encoder: the embeddings and the stack of layers of any family, on packed tokens, with no head."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bert_engine.layer.eager import back_to_back
from bert_engine.layer.module import TransformerLayer
from bert_engine.layer.packing import trust
from bert_engine.models.config import EncoderConfig
from bert_engine.models.families import family_of
from bert_engine.models.modules import Dense, Norm
from bert_engine.models.pooling import rows_of
from bert_engine.models.relative import DenseLayout
from bert_engine.ops.amp import compute_dtype
from bert_engine.ops.dropout import draw_keys, dropout
from bert_engine.ops.embedding import embedding_sum
from bert_engine.support.torch_private import own_modules

VOCABULARY_MULTIPLE = 64  # the decoder's GEMMs are several times slower at an odd size
SINUSOID_AMPLITUDE = 0.04
LEAST_PICKED_TOKENS = 2048  # in training on a GPU


class Tokens(NamedTuple):
    """A packed batch. Positions count from 0 in each sequence."""

    ids: Tensor
    positions: Tensor
    types: Tensor | None
    cu_seqlens: Tensor
    longest: int

    @classmethod
    def of(
        cls, ids: Tensor, positions: Tensor | None, types: Tensor | None, starts: Tensor | None, longest: int | None
    ) -> "Tokens":
        """From a model's arguments."""
        if starts is None:
            rows, longest = ids.shape
            starts = trust(torch.arange(0, rows * longest + 1, longest, dtype=torch.int32, device=ids.device))
            if positions is None:
                positions = torch.arange(longest, device=ids.device).expand(rows, longest)
        if positions is None or longest is None:
            raise ValueError("cu_seqlens needs position_ids and max_seqlen beside it")
        return cls(ids.flatten(), positions.flatten(), None if types is None else types.flatten(), starts, longest)


class Encoder(nn.Module):
    """The rows of `words` past `vocab_size` are padding, which is zero and stays so.

    `norm` follows the embeddings of a post-LN model, and the last layer of a pre-LN one. Without `initialize`, the
    matrices are left for a checkpoint to fill.
    """

    frequencies: Tensor | None

    def __init__(self, config: EncoderConfig, initialize: bool = True) -> None:
        super().__init__()
        self.config, self.family = config, family_of(config)
        layer, width = config.layer, config.embedding_width
        padded = math.ceil(config.vocab_size / VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE
        self.words = nn.Parameter(torch.empty(padded, width))
        self.positions = _table(config.max_position_embeddings if config.has_position_table else 0, width)
        self.token_types = _table(config.type_vocab_size, width)
        self.relative_bias = _table(config.relative_buckets, layer.heads)
        self.relative_embeddings = _table(layer.relative_rows, layer.hidden_size)
        self.relative_norm = Norm(layer, layer.hidden_size) if config.relative_norm else None
        self.embedding_norm = Norm(layer, width) if config.embedding_norm else None
        self.norm = Norm(layer, layer.hidden_size if layer.pre_layer_norm else width)
        self.projection = Dense(width, layer.hidden_size) if config.embedding_size else None
        with _SkipInitialization():
            self.layers = nn.ModuleList(self._layer(index) for index in range(config.num_hidden_layers))
        self.register_buffer("frequencies", _frequencies(config) if config.stored_frequencies else None)
        with torch.no_grad():
            if initialize:
                self._initialize()
            self.words[config.vocab_size :] = 0

    def _layer(self, index: int) -> TransformerLayer:
        rates, own = self.family.dropouts(self.config), self.family.layer_config(self.config, index)
        layer = TransformerLayer(
            replace(self.config.layer, hidden_dropout_ratio=rates.output, **own),
            attention_output_dropout=rates.attention_output,
            activation_dropout=rates.activation,
        )
        for name in self.family.absent:
            setattr(layer, name, None)
        return layer

    def _initialize(self) -> None:
        """In a fixed order, so that a seed always gives the same model."""
        config, initialize = self.config, self.family.initialize
        for table in self._tables:
            initialize(table, "input", config)
        if self.projection:
            initialize(self.projection.weight, "input", config)
        layer: Any
        for layer in self.layers:
            for reads, writes in ((layer.attn_qkvw, layer.attn_ow), (layer.inter_w, layer.output_w)):
                initialize(reads, "input", config)
                initialize(writes, "residual", config)
        if self.positions is not None and config.position_init == "sinusoidal":
            self.positions.copy_(_sinusoids(*self.positions.shape))

    def embedding_parameters(self) -> list[nn.Parameter]:
        """For the Engine: those before the first layer."""
        modules = (self._first_norm, self.projection, self.relative_norm)
        return self._tables + [p for module in modules if module for p in module.parameters()]

    @property
    def _tables(self) -> list[nn.Parameter]:
        tables = (self.words, self.positions, self.token_types, self.relative_bias, self.relative_embeddings)
        return [table for table in tables if table is not None]

    @property
    def _first_norm(self) -> Norm | None:
        return self.embedding_norm if self.config.layer.pre_layer_norm else self.norm

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """`input_ids` is [batch, seq], or [tokens] with `position_ids`, `cu_seqlens` and `max_seqlen`.

        `rows` counts through all tokens, and picks those that the result is for.
        """
        return self.run(Tokens.of(input_ids, position_ids, token_type_ids, cu_seqlens, max_seqlen), rows)

    def run(self, tokens: Tokens, rows: Tensor | None = None) -> Tensor:
        """What `forward` returns: here the states, and under a head its logits."""
        return self.states(tokens, rows)

    def states(self, tokens: Tokens, rows: Tensor | None = None) -> Tensor:
        """[tokens or rows, hidden]."""
        if tokens.longest > self.config.max_length:
            most = self.config.max_length
            raise ValueError(f"this model takes sequences of up to {most} tokens; got {tokens.longest}")
        x = self._embed(tokens)
        if self.relative_bias is None:
            x = self._stack(x, rows, cu_seqlens=tokens.cu_seqlens, max_seqlen=tokens.longest)
        else:
            dense = DenseLayout.of(tokens.cu_seqlens, len(x), tokens.longest)
            x = dense.gather(self._stack(dense.spread(x), attention_mask=dense.score_bias(self.relative_bias)))
            x = x if rows is None else rows_of(x, rows)
        return self.norm(x, compute_dtype(self.words)) if self.config.layer.pre_layer_norm else x

    def _embed(self, tokens: Tokens) -> Tensor:
        config, tables, ids = self.config, [self.words], [tokens.ids]
        if self.positions is not None:
            tables.append(self.positions)
            ids.append(tokens.positions + config.first_position if config.first_position else tokens.positions)
        if self.token_types is not None:
            tables.append(self.token_types)
            types = tokens.types if len(self.token_types) > 1 else None  # A tokenizer may mark a second text anyway.
            ids.append(torch.zeros_like(tokens.ids) if types is None else types)
        dtype = torch.float32 if config.layer.fp32_residual else None
        if (scales := self.family.word_scales(config, tokens.ids, tokens.cu_seqlens)) is None:
            x = embedding_sum(tables, ids, dtype)
        else:
            x = embedding_sum(tables[:1], ids[:1], dtype) * scales[:, None]
            x = x + embedding_sum(tables[1:], ids[1:], dtype) if tables[1:] else x
        if norm := self._first_norm:
            x = norm(x)
        x = self._dropout(x, self.family.embedding_dropout(config))
        return self.projection(x) if self.projection else x

    def _stack(self, x: Tensor, rows: Tensor | None = None, **batch: Any) -> Tensor:
        if self.frequencies is not None:
            batch["frequencies"] = self.frequencies.float()
        if (table := self.relative_embeddings) is not None:
            batch["relative_embeddings"] = self.relative_norm(table) if self.relative_norm else table
        if self.family.causal:
            batch["causal"] = True
        compiles = torch.compiler.is_compiling()
        last_picks = not compiles and rows is not None and self._picking_pays(x, rows)
        keys = iter(draw_keys(x.device, sum(bool(layer.drops_out) for layer in self.layers)))
        layer: Any
        with nullcontext() if compiles else back_to_back():
            for number, layer in enumerate(self.layers, 1):
                lora = own_modules(layer).get("lora")
                arguments = batch if lora is None else {**batch, "adapters": lora()}
                if last_picks and number == len(self.layers):
                    arguments = {**arguments, "rows": rows}
                x = layer(x, dropout_key=next(keys) if layer.drops_out else None, **arguments)
        return x if rows is None or last_picks else rows_of(x, rows)

    def _picking_pays(self, x: Tensor, rows: Tensor) -> bool:
        """Whether the last layer should compute `rows` alone. A backward takes a few more launches for that."""
        is_short = x.is_cuda and self.training and len(x) < LEAST_PICKED_TOKENS
        return len(self.layers) > 0 and 0 < len(rows) <= len(x) and not is_short

    def _dropout(self, x: Tensor, rate: float) -> Tensor:
        return dropout(x, rate) if self.training else x


class _SkipInitialization(TorchFunctionMode):
    """Skips a layer's own initialization, since its weights come from its family or from a checkpoint."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.init.normal_ or func is Tensor.normal_:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def _table(rows: int, columns: int) -> nn.Parameter | None:
    return nn.Parameter(torch.empty(rows, columns)) if rows else None


def _frequencies(config: EncoderConfig) -> Tensor:
    size, theta = config.layer.attention.head_size, config.layer.rotary_theta
    assert theta is not None
    return theta ** -(torch.arange(0, size, 2) / size)


def _sinusoids(positions: int, columns: int) -> Tensor:
    """Neighbouring positions start alike, which shortens the plateau before attention finds them."""
    column = torch.arange(columns)
    angles = torch.arange(positions)[:, None] * 10_000 ** (-(column - column % 2) / columns)
    return SINUSOID_AMPLITUDE * torch.sin(angles + column % 2 * (math.pi / 2))
