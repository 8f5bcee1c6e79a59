"""Writes rows of `text` and `label` in every form that is read. Each writer returns the keys that its form needs."""

import csv
import gzip
import json

import pytest

pandas = pytest.importorskip("pandas")
openpyxl = pytest.importorskip("openpyxl")

NUMBERED = {"header": False, "text_column": 1, "label_column": 2}


def by_csv(above=(), header=True, encoding="utf-8", row=list, keys=(), **options):
    def write(path, rows):
        with path.open("w", newline="", encoding=encoding) as file:
            writer = csv.writer(file, **options)
            writer.writerows([*above, *[["text", "label"]] * header, *(row(one.values()) for one in rows)])
        return dict(keys)

    return write


def by_pandas(method, **options):
    return lambda path, rows: getattr(pandas.DataFrame(rows), method)(path, **options)


def by_text(spell, keys=()):
    def write(path, rows):
        path.write_text(spell(rows), encoding="utf-8")
        return dict(keys)

    return write


def as_r_does(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        lines = [["text", "label"], *([number, *row.values()] for number, row in enumerate(rows, 1))]
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(lines)


def as_report(path, rows):
    """Behind a sheet of notes, below a title, and off the left edge."""
    book = openpyxl.Workbook()
    book.active.append(["Exported for the review team"])
    sheet = book.create_sheet("Rows")
    for row in [["Tickets"], [], ["ID", "Text", "Label"], *([n, *row.values()] for n, row in enumerate(rows))]:
        sheet.append([None, *row])
    book.save(path)


def as_bare_sheet(path, rows):
    pandas.DataFrame(rows).to_excel(path, header=False, index=False)
    return NUMBERED


def as_folders(path, rows):
    for number, row in enumerate(rows):
        (path / row["label"]).mkdir(parents=True, exist_ok=True)
        (path / row["label"] / f"{number}.txt").write_text(row["text"], encoding="utf-8")
    (path / "sources.txt").write_text("where the texts came from")


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def joined(rows):
    return "".join(f"{row['text']}\t{row['label']}\n" for row in rows)


FORMS = {
    "plain.csv": by_csv(),
    "excel.csv": by_csv(encoding="utf-8-sig", delimiter=";"),
    "windows.csv": by_csv(encoding="cp1252", keys={"encoding": "cp1252"}),
    "unicode-all-the-same.csv": by_csv(keys={"encoding": "cp1252"}),
    "titled.csv": by_csv(above=[["Tickets, 2024", ""], []]),
    "bars.csv": by_csv(delimiter="|", quoting=csv.QUOTE_ALL),
    "carets.csv": by_csv(delimiter="^", keys={"delimiter": "^"}),
    "trailing.csv": by_csv(row=lambda cells: [*cells, ""]),
    "bare.csv": by_csv(header=False, keys=NUMBERED),
    "bare-quoted.tsv": by_csv(header=False, keys=NUMBERED, delimiter="\t", quoting=csv.QUOTE_ALL),
    "unicode.txt": by_csv(encoding="utf-16", delimiter="\t"),
    "titled.txt": by_csv(above=[["Tickets"], []], delimiter="\t"),
    "commas.txt": by_csv(),
    "r.csv": as_r_does,
    "index.csv": by_pandas("to_csv"),
    "index.tsv.gz": by_pandas("to_csv", sep="\t"),
    "index.xlsx": by_pandas("to_excel"),
    "report.xlsx": as_report,
    "bare.xlsx": as_bare_sheet,
    "a.parquet": by_pandas("to_parquet"),
    "a.feather": by_pandas("to_feather"),
    **{f"{o}.json": by_pandas("to_json", orient=o) for o in ("columns", "index", "records", "split", "table")},
    "a.jsonl": by_text(as_lines),
    "lines.json": by_text(as_lines),
    "a.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(as_lines(rows).encode())) and None,
    "wrapped.json": by_text(lambda rows: json.dumps({"version": 1, "data": rows}, indent=2)),
    "lists.json": by_text(lambda rows: json.dumps({key: [row[key] for row in rows] for key in rows[0]})),
    "jq.jsonl": by_text(lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows)),
    "folders": as_folders,
}
# These have no way to write a tab or a line end in a text.
ONE_LINE_FORMS = {
    "joined.tsv": by_text(lambda rows: "text\tlabel\n" + joined(rows)),
    "joined.txt": by_text(lambda rows: "text\tlabel\n" + joined(rows)),
    "bare.tsv": by_text(joined, NUMBERED),
    "bare.txt": by_text(joined, NUMBERED),
    "fasttext.txt": by_text(lambda rows: "".join(f"__label__{row['label']} {row['text']}\n" for row in rows)),
}
