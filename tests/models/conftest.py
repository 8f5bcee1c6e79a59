import pytest


@pytest.fixture(autouse=True)
def _buckets_as_on_a_cpu(request, monkeypatch):
    """On a GPU, transformers divides by a reciprocal, which puts a distance of the tiny DeBERTa in another bucket."""
    if request.node.get_closest_marker("gpu"):
        from transformers.models.deberta_v2 import modeling_deberta_v2 as deberta

        buckets = deberta.make_log_bucket_position
        monkeypatch.setattr(
            deberta, "make_log_bucket_position", lambda places, *sizes: buckets(places.cpu(), *sizes).to(places.device)
        )
