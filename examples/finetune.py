"""Fine-tunes a Hugging Face model on bert-engine's layers, to tell real sentences from shuffled ones.

python examples/finetune.py [--model NAME_OR_FOLDER] [--steps N] [--output FOLDER]
"""

import argparse
import random
import re
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

import bert_engine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--output", default="runs/finetune")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=2)
bert_engine.replace_layers(model)  # the only line that differs from a plain transformers script

# The sentences of Python's reference manual, every second one shuffled.
random.seed(0)
sentences = sorted(set(re.findall(r"[A-Z][a-z, ]{30,200}\.", " ".join(" ".join(topics.values()).split()))))
random.shuffle(sentences)
examples = []
for index, sentence in enumerate(sentences):
    words, shuffled = sentence[:-1].lower().split(), index % 2
    if shuffled:
        random.shuffle(words)
    examples.append({**tokenizer(" ".join(words), truncation=True, max_length=64), "labels": shuffled})
held_out = len(examples) // 5

trainer = Trainer(
    model,
    TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=16,
        learning_rate=1e-4,
        bf16=torch.cuda.is_available(),
        save_strategy="no",
    ),
    train_dataset=examples[held_out:],
    eval_dataset=examples[:held_out],
    processing_class=tokenizer,
    compute_metrics=lambda result: {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()},
)
trainer.train()
print(f"accuracy on {held_out} held-out sentences: {trainer.evaluate()['eval_accuracy']:.1%}")
trainer.save_model()  # a plain Hugging Face folder, which needs no bert-engine
