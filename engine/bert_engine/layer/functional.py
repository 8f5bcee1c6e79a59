"""The layer as a function of its weights, for our module and for models that keep their own parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bert_engine.layer import compiled, eager, fp8, inputs, relative
from bert_engine.layer.adapters import Adapter, described
from bert_engine.layer.call import Call
from bert_engine.layer.handle import LayerHandle
from bert_engine.layer.masks import score_bias
from bert_engine.layer.packing import with_usable_offsets
from bert_engine.layer.parameters import Weights, flattened
from bert_engine.native import extension
from bert_engine.ops.dropout import draw_key


def call_of(
    handle: LayerHandle,
    parameters: Weights,
    x: Tensor,
    attention_mask: Tensor | None = None,
    training: bool = False,
    *,
    causal: bool = False,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    positions: Tensor | None = None,
    frequencies: Tensor | None = None,
    adapters: Sequence[Adapter] = (),
    relative_embeddings: Tensor | None = None,
    relative_dropout: float | None = None,
    key: Tensor | None = None,
) -> Call:
    config = handle.config
    inputs.check_batch(config.hidden_size, x, attention_mask, causal, cu_seqlens, max_seqlen)
    relative.check_table(config, relative_embeddings)
    tensors, parts = flattened(parameters)
    matrices, numbers = described(adapters)
    x, dtype = inputs.typed_input(config, x, tensors[0])
    bias = None if attention_mask is None else score_bias(attention_mask, x, config.heads)
    positions = None if positions is None else inputs.token_positions(config, positions, x)
    frequencies = None if frequencies is None else inputs.rotary_frequencies(config, frequencies)
    if (
        key is None
        and training
        and (handle.has_dropout or relative_dropout or any(adapter.dropout > 0 for adapter in adapters))
    ):
        key = draw_key(x.device, handle.dropout_seed)
    if relative_embeddings is not None:
        rate = config.hidden_dropout_ratio if relative_dropout is None else relative_dropout
        table = relative.dropped(relative_embeddings, rate, key)
        tensors.append(relative.projected(table, parameters, adapters, key is not None))
        parts.append(1)
    learned = bias is not None and bias.requires_grad and torch.is_grad_enabled()
    batch = (bias, cu_seqlens, positions, frequencies, key, max_seqlen, causal, learned)
    return Call(
        x, tensors + matrices, parts, dtype, numbers or None, *batch, config.fp8 and fp8.suits(config, x, dtype)
    )


def run_layer(
    handle: LayerHandle,
    parameters: Weights,
    x: Tensor,
    attention_mask: Tensor | None = None,
    *,
    training: bool,
    rows: Tensor | None = None,
    **arguments: Any,
) -> Tensor:
    """`arguments` are those of `TransformerLayer.forward`, a `relative_dropout`, and a `key` that was drawn ahead."""
    call = call_of(handle, parameters, x, attention_mask, training, **arguments)
    grad = torch.is_grad_enabled() and (
        call.x.requires_grad or call.bias_is_learned or any(p.requires_grad for p in call.parameters)
    )
    recompute = grad and handle.gradient_checkpointing

    if torch.compiler.is_compiling():
        given = (handle.text, grad, *call)
        output = checkpoint(_compiled_output, *given, use_reentrant=False) if recompute else _compiled_output(*given)
        return output if rows is None else output[rows]

    call = with_usable_offsets(call)
    if not recompute:
        return eager.run(handle, grad, *call, rows=rows)
    # Our own dropout repeats from its key. Only the library attention's needs the generator put back.
    native = extension()
    draws = call.dropout_key is not None and native.attends_in_library(handle.id, native.Call(*call))
    return checkpoint(eager.run, handle, True, *call, rows=rows, use_reentrant=False, preserve_rng_state=draws)


def _compiled_output(*given: object) -> Tensor:
    return compiled.layer(*given)[0]


def explain_layer(
    handle: LayerHandle, parameters: Weights, x: Tensor, attention_mask: Tensor | None = None, **arguments: Any
) -> str:
    call = with_usable_offsets(call_of(handle, parameters, x, attention_mask, **arguments))
    return extension().explain_layer(handle.id, extension().Call(*call))
