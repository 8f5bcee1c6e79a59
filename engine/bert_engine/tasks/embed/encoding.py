"""How an embedder reads a text: with which prompt, and up to which length."""

from collections.abc import Sequence

import numpy as np

from bert_engine.data.examples.examples import Examples, Ragged, runs
from bert_engine.data.examples.framing import Framer
from bert_engine.support.errors import UserError
from bert_engine.tasks.embed.config import EmbedConfig
from bert_engine.tasks.search.recipe import ROLES, Recipe


class Prompts:
    def __init__(self, config: EmbedConfig, recipe: Recipe) -> None:
        given = zip(ROLES, (config.query_prompt, config.document_prompt), strict=True)
        self._given = {role: prompt for role, prompt in given if prompt is not None}
        self.of_role = recipe.role_prompts() | self._given
        self.named = recipe.prompts_with(self.of_role)
        self._name, self._default = config.prompt_name, recipe.default_prompt
        if self._name is not None and self._name not in self.named:
            raise UserError(f"task.prompt_name must be one of {', '.join(self.named)}; got {self._name!r:.60}")

    def to_predict(self) -> str:
        if self._name is None and self._given:
            role = next(iter(self._given))
            raise UserError(
                f"task.{role}_prompt is put before a {role}, and nothing says that these texts are; "
                f"add task.prompt_name={role}"
            )
        return self.named[self._name] if self._name else self._default

    def check_all_used(self) -> None:
        """A file's texts all get one prompt, so any other that was given would have no effect."""
        if self._name is not None and (idle := self._given.keys() - {self._name}):
            raise UserError(f"task.{min(idle)}_prompt has no effect with task.prompt_name={self._name}; leave it out")


def frame(framer: Framer, tokens: Ragged, limits: np.ndarray) -> Examples:
    """Frames each text within its own limit, which is at most the framer's."""
    if (limits == framer.limit).all():
        return framer.frame(tokens)
    kept = np.minimum(tokens.lengths, np.maximum(limits - (framer.limit - framer.room()), 0))
    starts = tokens.offsets[1:] - kept if framer.tokenizer.truncation_side == "left" else tokens.offsets[:-1]
    framed = framer.frame(Ragged.cut(tokens.values[runs(starts, kept)], kept))
    return Examples(framed, cut=Ragged.cut(kept < tokens.lengths))


def prefixed(texts: Sequence[str], prompts: Sequence[str], prompt_of: np.ndarray) -> Sequence[str]:
    if not any(prompts):
        return texts
    return [prompts[which] + text for which, text in zip(prompt_of.tolist(), texts, strict=True)]
