"""Other libraries' names for the layer."""

from bert_engine.compat import deepspeed as deepspeed
