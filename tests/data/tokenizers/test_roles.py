"""Only masked LM needs a pad, cls, sep and mask token. For any other task, the ids are transformers'."""

import pytest
import tokenizers
import transformers

from bert_engine.data.tokenizers import load_tokenizer
from bert_engine.support.errors import UserError
from tests.data.samples import prose
from tests.data.tokenizers.published import reachable


def framed(tokenizer, *texts):
    each = (tokenizer.encode([text])[0].tolist() for text in texts)
    return [one for index, _ in tokenizer.template(len(texts)) for one in (next(each) if index is None else [index])]


def assert_as_in_transformers(source, saved):
    ours, theirs = load_tokenizer(source, masked_lm=False), transformers.AutoTokenizer.from_pretrained(source)
    ours.save(saved)
    again = transformers.AutoTokenizer.from_pretrained(saved)
    assert again.special_tokens_map == theirs.special_tokens_map
    for texts in (["ba ko"], [""], ["ba", "ko mi"], [f"ba{theirs.eos_token} <pad> <s>"]):
        assert framed(ours, *texts) == theirs(*texts)["input_ids"] == again(*texts)["input_ids"]
    assert 0 <= ours.special.pad < ours.vocab_size


def gpt2(folder, **settings):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(prose(5), 270, special_tokens=["<|endoftext|>"], show_progress=False)
    vocab = backend.get_vocab() | {"<pad>": 270, "<s>": 271}  # These are ordinary tokens, as in Qwen's vocabulary.
    transformers.GPT2Tokenizer(vocab=vocab, merges=[], **settings).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("settings", [{}, {"pad_token": "<|endoftext|>", "padding_side": "left"}])
def test_a_decoders_tokenizer_gets_no_roles(tmp_path, settings):
    assert_as_in_transformers(gpt2(tmp_path / "source", **settings), tmp_path / "saved")
    assert load_tokenizer(tmp_path / "source", masked_lm=False).padding_side == settings.get("padding_side", "right")


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small"])
def test_published_tokenizers_without_our_roles(tmp_path, name):
    assert_as_in_transformers(reachable(name), tmp_path)


def test_masked_lm_names_the_role_that_lacks(tmp_path):
    with pytest.raises(UserError, match=r"no mask token .* which masked LM needs"):
        load_tokenizer(gpt2(tmp_path))


def test_what_masked_lm_put_around_a_text_stays_for_fine_tuning(tmp_path):
    source = gpt2(tmp_path / "source", cls_token="<s>", mask_token="<mask>")
    load_tokenizer(source).save(tmp_path / "saved")
    assert framed(load_tokenizer(source, masked_lm=False), "") == []
    assert framed(load_tokenizer(tmp_path / "saved", masked_lm=False), "") == [271, 0]


def test_a_file_that_names_no_roles_gets_those_of_its_vocabulary(any_tokenizer):
    tokenizer = load_tokenizer(any_tokenizer, masked_lm=False)
    assert list(map(tokenizer.token, framed(tokenizer, ""))) in (["[CLS]", "[SEP]"], ["<s>", "</s>"])
