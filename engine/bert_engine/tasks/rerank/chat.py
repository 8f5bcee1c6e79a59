"""A query and a document as a decoder reads them: in its chat template, as sentence-transformers gives them."""

import itertools
from collections.abc import Sequence

import numpy as np

from bert_engine.data.examples.examples import Examples, Ragged, offsets_of, runs
from bert_engine.data.tokenizers import Tokenizer
from bert_engine.support.errors import UserError

# The prompt of Qwen3-Reranker's model card, whose first releases came with a template for plain chats.
_QWEN3_TEMPLATE = r"""{%- set said = namespace(
    system="Given a web search query, retrieve relevant passages that answer the query", query="", document=""
) -%}
{%- for message in messages -%}
    {%- if message.role == "system" -%}{%- set said.system = message.content -%}{%- endif -%}
    {%- if message.role == "query" -%}{%- set said.query = message.content -%}{%- endif -%}
    {%- if message.role == "document" -%}{%- set said.document = message.content -%}{%- endif -%}
{%- endfor -%}
{{- '<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct ' -}}
{{- 'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n' -}}
{{- "<Instruct>: " + said.system + "\n<Query>: " + said.query + "\n<Document>: " + said.document -}}
{{- "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n" -}}
"""
_PROBES = ("qvx", "0 7 0 7")  # They end in different tokens.


class ChatFramer:
    """A tokenizer whose template leaves the pair out gets Qwen3-Reranker's, and is saved with that."""

    def __init__(self, tokenizer: Tokenizer, limit: int, instruction: str) -> None:
        self._tokenizer, self._limit, self._chat = tokenizer, limit, tokenizer.transformers
        self._lead = [{"role": "system", "content": instruction}] if instruction else []
        if not all(probe in self._render(_PROBES[:1], _PROBES[1:])[0] for probe in _PROBES):
            self._chat.chat_template = _QWEN3_TEMPLATE
        backwards = [tokenizer.ids(text)[::-1] for text in self._render(_PROBES, _PROBES)]
        shared = itertools.takewhile(lambda ids: ids[0] == ids[1], zip(*backwards, strict=False))
        self._ending = np.array([one for one, _ in shared][::-1], np.int32)
        if limit <= (prompt := len(tokenizer.ids(self._render([""], [""])[0]))):
            raise UserError(f"data.seq_length must be above {prompt}, the tokens of the model's prompt; got {limit}")

    def frame(self, queries: Sequence[str], documents: Sequence[str]) -> Examples:
        """A text that is cut keeps the template's ending, after which the model answers."""
        found, ends = self._tokenizer.encode(self._render(queries, documents), limit=self._limit)
        whole = np.diff(ends, prepend=0)
        lengths, cut = np.minimum(whole, self._limit), whole > self._limit
        starts = ends - (lengths if self._tokenizer.truncation_side == "left" else whole)
        ids, offsets = found[runs(starts, lengths)].astype(np.int32), offsets_of(lengths)
        ids[offsets[1:][cut, None] + np.arange(-len(self._ending), 0)] = self._ending
        types = Ragged(np.zeros(len(ids), np.int8), offsets)
        return Examples(ids=Ragged(ids, offsets), types=types, lengths=Ragged.cut(lengths), cut=Ragged.cut(cut))

    def _render(self, queries: Sequence[str], documents: Sequence[str]) -> list[str]:
        from jinja2 import TemplateError

        chats = [
            [*self._lead, {"role": "query", "content": query}, {"role": "document", "content": document}]
            for query, document in zip(queries, documents, strict=True)
        ]
        try:
            return self._chat.apply_chat_template(chats, tokenize=False) if chats else []
        except TemplateError as error:
            raise UserError(f"the chat template of {self._tokenizer.name} fails on a pair: {error}") from None
