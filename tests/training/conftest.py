from tests.pretrain.conftest import _no_plot, corpus, new_run, plots, stopped  # noqa: F401
