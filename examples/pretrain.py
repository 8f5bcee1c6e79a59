"""Pretrains a small BERT on the text that comes with Python, and loads the result in transformers.

python examples/pretrain.py [KEY=VALUE ...]   # for instance data.train=corpus/ train.steps=5000
"""

import sys

from transformers import pipeline

import bert_engine

overrides = {"output": "runs/example", "train.steps": 600} | dict(item.split("=", 1) for item in sys.argv[1:])

# The same as `bert-engine pretrain quickstart ...`. Started again, it goes on from its last checkpoint.
result = bert_engine.train("quickstart", overrides)

fill_mask = pipeline("fill-mask", model=str(result.model))
for guess in fill_mask(f"An exception is {fill_mask.tokenizer.mask_token} if the key is missing."):
    print(f"{guess['score']:6.1%}  {guess['sequence']}")
