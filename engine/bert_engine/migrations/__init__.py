"""All that reads a format which an earlier release stored."""

from bert_engine.migrations.pickles import load_pickle as load_pickle
