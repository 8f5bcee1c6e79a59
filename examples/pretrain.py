"""Pretrains a small BERT on the text that comes with Python, and loads the result in transformers.

python examples/pretrain.py [KEY=VALUE ...]   # for instance data.train=corpus/ train.steps=5000
"""

import subprocess
import sys

from transformers import pipeline

settings = {"output": "runs/example", "train.steps": "600"} | dict(item.split("=", 1) for item in sys.argv[1:])
overrides = [f"{key}={value}" for key, value in settings.items()]

# The same as `bert-engine pretrain quickstart ...`. Started again, it goes on from its last checkpoint.
subprocess.run([sys.executable, "-m", "engine", "pretrain", "quickstart", *overrides], check=True)

fill_mask = pipeline("fill-mask", model=f"{settings['output']}/model")
for guess in fill_mask(f"An exception is {fill_mask.tokenizer.mask_token} if the key is missing."):
    print(f"{guess['score']:6.1%}  {guess['sequence']}")
