"""DeBERTa's encoder. Its own builds a mask and a table of distances for every pair of tokens; ours needs neither."""

from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn

from bert_engine.layer.eager import back_to_back
from bert_engine.models.swap.plan import Plan
from bert_engine.models.swap.refusals import check_attentions, refuse
from bert_engine.models.swap.rotary import SwappedModel, kept_tokens, plan_padding
from bert_engine.models.swap.stack import Looping, all_swapped, chain


def check_encoder(encoder: Any) -> None:
    if encoder.conv is not None:
        refuse("the convolution of DeBERTa-v2 (conv_kernel_size)")
    if not encoder.relative_attention:
        refuse("a DeBERTa without relative_attention")


class SwappedDisentangledStack(Looping):
    layer: nn.ModuleList

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor,
        output_hidden_states: bool = True,
        output_attentions: bool = False,
        query_states: Tensor | None = None,
        relative_pos: Tensor | None = None,
        return_dict: bool = True,
    ) -> Any:
        check_attentions(None, output_attentions)
        x, layers, plan = hidden_states, list(self.layer), Plan(hidden_states.dtype)
        if query_states is not None or relative_pos is not None:
            refuse("query_states or a relative_pos of the caller's")
        if not all_swapped(layers):
            refuse("one of transformers' own DeBERTa layers among the swapped ones")
        keep = kept_tokens(attention_mask, x.shape[:2], x.device)
        plan_padding(plan, keep, self._reads, None)
        chain(plan, layers, x.device, {"output_hidden_states": output_hidden_states})
        with nullcontext() if plan.readings is None else back_to_back():
            return super().forward(x, keep[:, None, None], output_hidden_states, False, None, plan, return_dict)


class SwappedDisentangledModel(SwappedModel):
    """transformers' own asks for the states of every layer in each call, which would unpack them after each."""

    added = ()

    def _forward(self, **kwargs: Any) -> Any:
        model, ids, embedded = cast(Any, self), kwargs.get("input_ids"), kwargs.get("inputs_embeds")
        if (ids is None) == (embedded is None) or model.z_steps > 1:
            return self.original.forward(self, **kwargs)
        given, mask = cast(Tensor, embedded if ids is None else ids), kwargs.get("attention_mask")
        x = model.embeddings(ids, kwargs.get("token_type_ids"), kwargs.get("position_ids"), mask, embedded)
        flags = {
            name: getattr(model.config, name) if kwargs.get(name) is None else kwargs[name]
            for name in ("output_hidden_states", "output_attentions", "return_dict")
        }
        return model.encoder(x, given.new_ones(given.shape[:2], dtype=torch.bool) if mask is None else mask, **flags)
