"""Other libraries' names for the layer."""

from engine.compat import deepspeed as deepspeed
