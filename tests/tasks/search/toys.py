"""Search data in each form, and the models of sentence-transformers to compare with."""

import json
import random

from tests.tasks.toys import WORDS, paired, write


def sentence_transformer(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu")


def cross_encoder(folder, **options):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder), device="cpu", **options)


def with_recipe(bert, folder, pooling=None, dense=False, encoder=None, **model):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    parts = [modules.Transformer(str(bert), max_seq_length=16, **encoder or {}), modules.Pooling(32, **pooling or {})]
    parts += [modules.Dense(parts[1].get_embedding_dimension(), 12), modules.Normalize()] if dense else []
    SentenceTransformer(modules=parts, device="cpu", **model).save(str(folder), create_model_card=False)
    return folder


def edit(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def with_negatives(count, seed=0, scores=False, negatives=None):
    """Rows have from one to three negatives, unless `negatives` says how many."""
    draw, rows = random.Random(seed), []
    for row in paired(count, seed):
        own = [" ".join(draw.sample(WORDS, draw.randint(2, 7))) for _ in range(negatives or draw.randint(1, 3))]
        taught = {"scores": [draw.gauss(3, 1), *(draw.gauss(0, 2) for _ in own)]} if scores else {}
        rows.append({"query": row["anchor"], "positive": row["positive"], "negatives": own, **taught})
    return rows


def judged_pairs(count, seed=0):
    return [
        {"query": row["query"], "passage": text, "label": int(text == row["positive"])}
        for row in with_negatives(count, seed)
        for text in (row["positive"], *row["negatives"])
    ]


def scored_pairs(count, seed=0, lowest=0):
    """As in the STS benchmark. The score grows with the words that the two share."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        words, shared = draw.sample(WORDS, 10), draw.randint(0, 4)
        rows.append({"sentence1": " ".join(words[:5]), "sentence2": " ".join(words[5 - shared :][:5]), "score": shared})
        rows[-1]["score"] = lowest + 0.9 * shared
    return rows


def write_corpus(folder, count=130):
    """Query N has document N at grade 2, and some have the next one at grade 1 or 0. Returns queries and documents."""
    rows = paired(count)
    queries = {f"q{number}": row["anchor"] for number, row in enumerate(rows[:60])}
    documents = {f"{number:03}": row["positive"] for number, row in enumerate(rows)}
    (folder / "qrels").mkdir(parents=True)
    write(folder / "queries.jsonl", [{"_id": name, "text": text} for name, text in queries.items()])
    titled = [(name, *text.split(" ", 1)) for name, text in documents.items()]
    write(folder / "corpus.jsonl", [{"_id": name, "title": title, "text": text} for name, title, text in titled])
    for split, numbers in {"train": range(40), "dev": range(40, 48), "test": range(48, 60)}.items():
        lines = [f"q{number}\t{number:03}\t2\n" for number in numbers]
        lines += [f"q{number}\t{number + 1:03}\t{number % 2}\n" for number in numbers[::3]]
        (folder / f"qrels/{split}.tsv").write_text("".join(["query-id\tcorpus-id\tscore\n", *lines]))
    return queries, documents


def trec_eval(qrels, run):
    """Takes a file of BEIR's qrels or a dict of them. Returns the three means."""
    import pytrec_eval

    if not isinstance(qrels, dict):
        lines, qrels = qrels.read_text().splitlines()[1:], {}
        for query, document, grade in map(str.split, lines):
            qrels.setdefault(query, {})[document] = int(grade)
    found = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recip_rank", "recall.100"}).evaluate(run).values()
    return {
        "ndcg_at_10": sum(one["ndcg_cut_10"] for one in found) / len(found),
        "mrr_at_10": sum(one["recip_rank"] for one in found if one["recip_rank"] > 0.099) / len(found),
        "recall_at_100": sum(one["recall_100"] for one in found) / len(found),
    }
