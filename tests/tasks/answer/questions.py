"""Questions whose answer is the word of a topic among fillers."""

import random

from tests.tasks.toys import FILLERS, TOPICS


def asked(count, seed=0, words=(3, 70), without=0.0):
    """Rows as on the hub. A share `without` has no answer."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        before, after = (" ".join(rng.choices(FILLERS, k=rng.randint(*words) // 2)) for _ in range(2))
        answer = "" if rng.random() < without else " ".join(rng.choices(TOPICS["sport"], k=rng.randint(1, 2)))
        answers = {"text": [answer], "answer_start": [len(before) + 1]} if answer else {"text": [], "answer_start": []}
        context = " ".join(filter(None, (before, answer, after))) + "."
        question = " ".join(rng.choices(FILLERS, k=rng.randint(1, 4)))
        rows.append({"id": f"q{number}", "question": question, "context": context, "answers": answers})
    return rows


def nested(rows):
    """As SQuAD's own files have them."""

    def paragraph(row):
        answers = [{"text": text, "answer_start": start} for text, start in zip(*row["answers"].values(), strict=True)]
        question = {"id": row["id"], "question": row["question"], "answers": answers, "is_impossible": not answers}
        return {"context": row["context"], "qas": [question]}

    return {"version": "v2.0", "data": [{"title": "All", "paragraphs": list(map(paragraph, rows))}]}
