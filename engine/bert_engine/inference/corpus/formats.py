"""Chooses the writer of an output by its name."""

from collections.abc import Sequence
from pathlib import Path

from bert_engine.data.files.parts import content_suffix
from bert_engine.inference.corpus.writers import ArrayWriter, CsvWriter, JsonLinesWriter, Writer
from bert_engine.inference.inputs import Input
from bert_engine.support.errors import UserError

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_REFUSED = (".arrow", ".feather", ".xlsx", ".xls", ".ods", ".npz", ".pt", ".pkl", ".zip", ".safetensors", ".bin")


def writer_for(output: Path, inputs: Sequence[Input] = (), keep: Sequence[str] = ()) -> Writer:
    """Goes by the suffix. Any that names no other format is JSON Lines."""
    suffix, outer = content_suffix(output), output.suffix.lower()
    if suffix in _REFUSED or (suffix != outer and (outer not in COMPRESSIONS or suffix in (".npy", ".parquet", ".pq"))):
        raise UserError(
            f"--output {output}: the results go into a .jsonl, .csv or .tsv file, which may be compressed "
            f"({', '.join(COMPRESSIONS)}), a .parquet file, a .npy file for embeddings, or a folder that ends in /"
        )
    if suffix in (".parquet", ".pq"):
        from bert_engine.inference.corpus.parquet import ParquetWriter

        return ParquetWriter(inputs, keep)
    if suffix == ".npy":
        return ArrayWriter()
    if suffix in (".csv", ".tsv"):
        return CsvWriter("," if suffix == ".csv" else "\t")
    return JsonLinesWriter()
