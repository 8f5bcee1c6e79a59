from engine.data.tokenizers import Tokenizer, load_tokenizer  # noqa: F401
