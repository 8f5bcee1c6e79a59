"""A swapped model is still the user's model: it is saved, copied, edited, wrapped and restored as before."""

import copy
import gc
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import bert_engine
from bert_engine.layer import compiled
from tests.models.swap.models import (
    assert_same,
    batch,
    gradients,
    outline,
    relative_error,
    save_tiny_model,
    skips_padding,
    tiny,
    with_swapped,
)

BOTH_KINDS = pytest.mark.parametrize("family", ["Bert", "ModernBert"])  # with a stack inside, and its own stack


def test_parameters_keep_their_identity_and_names_and_restore_undoes_all():
    model = tiny(head="ForMaskedLM")
    gc.collect()
    before, parameters, layers = outline(model), dict(model.named_parameters()), bert_engine.live_layers()
    assert bert_engine.replace_layers(bert_engine.replace_layers(model)) is model
    assert len(set(bert_engine.live_layers()) - set(layers)) == 2
    assert [(name, id(p)) for name, p in model.named_parameters()] == [(name, id(p)) for name, p in parameters.items()]
    assert "fused by bert-engine" in repr(model)
    assert "attention: general" in model.bert.encoder.layer[0].explain(torch.randn(1, 3, 32))
    assert bert_engine.restore_layers(bert_engine.restore_layers(model)) is model
    assert outline(model) == before
    assert bert_engine.live_layers() == layers


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@BOTH_KINDS
def test_a_copy_is_swapped_and_independent(family, duplicate):
    original, swapped = with_swapped(tiny(family, "ForMaskedLM"))
    twin, inputs = duplicate(swapped), batch("ForMaskedLM")
    for parameter in bert_engine.restore_layers(swapped).parameters():
        parameter.detach().zero_()
    assert skips_padding(twin, inputs)
    assert_same(original, twin, inputs)
    assert outline(bert_engine.restore_layers(twin)) == outline(original)


@pytest.mark.parametrize(("family", "head"), [("Bert", "ForMaskedLM"), ("ModernBert", "Model"), ("NomicBert", "Model")])
def test_save_pretrained_writes_the_same_files(tmp_path, family, head):
    for name, model in zip(["original", "swapped"], with_swapped(tiny(family, head)), strict=True):
        model.save_pretrained(tmp_path / name)
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "swapped" / file).read_bytes() == (tmp_path / "original" / file).read_bytes()


@pytest.mark.parametrize("how", ["reentrant", "non-reentrant", "option"])
@pytest.mark.parametrize("family", ["Bert", "ModernBert", "MegatronBert"])
def test_gradient_checkpointing_gives_the_same_gradients_with_dropout(device, family, how):
    plain = bert_engine.replace_layers(tiny(family, dropout=0.2).to(device))
    checkpointed, inputs = copy.deepcopy(plain), batch(device=device)
    if how == "option":
        bert_engine.replace_layers(checkpointed, gradient_checkpointing=True)
    else:
        checkpointed.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": how == "reentrant"})
    kept = []
    for model in (plain, checkpointed):
        torch.manual_seed(1)
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, seen=shapes: seen.append(t.shape) or t, lambda t: t):
            loss = model(**inputs).loss
        loss.backward()
        kept.append((22, 96) in shapes)  # Q, K and V of the real tokens
    assert kept == [True, False]
    torch.testing.assert_close(gradients(checkpointed), gradients(plain), rtol=1e-6, atol=1e-8)


def test_frozen_parameters():
    models = with_swapped(tiny())
    for model in models:
        model.bert.embeddings.requires_grad_(False)
        model.bert.encoder.layer[0].requires_grad_(False)
        model.bert.encoder.layer[1].attention.self.key.requires_grad_(False)
    assert_same(*models, batch())


def test_edits_after_the_swap_take_effect():
    models, fresh = with_swapped(tiny(attn_implementation="eager")), tiny(attn_implementation="eager")
    for model in models:
        model.load_state_dict(copy.deepcopy(fresh.state_dict()), assign=True)
        layers = model.bert.encoder.layer
        layers[0].output.dense = copy.deepcopy(fresh.bert.encoder.layer[1].output.dense)
        layers[0].intermediate.intermediate_act_fn = torch.nn.ReLU()
        layers[1] = copy.deepcopy(fresh.bert.encoder.layer[0])  # one of transformers' own, among ours
    assert_same(*models, batch())


def test_a_hook_on_a_layer_sees_and_changes_padded_tensors():
    models = with_swapped(tiny())
    for model in models:
        model.bert.encoder.layer[0].register_forward_hook(lambda layer, args, output: output + args[0][:, :1])
    assert_same(*models, batch())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@BOTH_KINDS
def test_a_model_cast_after_the_swap(device, family, dtype):
    models, inputs = with_swapped(tiny(family, "Model").to(device)), batch("Model", device=device)
    exact = models[0](**inputs)[0][:, :4]
    theirs, ours = (relative_error(model.to(dtype)(**inputs)[0][:, :4], exact) for model in models)
    assert ours < 2 * theirs


@pytest.mark.gpu
def test_data_parallel_replicas_run_on_their_own_weights():
    original, swapped = with_swapped(tiny().cuda())
    inputs, last = batch(lengths=(9, 3, 5, 9), device="cuda"), torch.cuda.device_count() - 1
    original(**inputs).loss.backward()
    torch.nn.DataParallel(swapped, device_ids=[0, last])(**inputs).loss.mean().backward()
    assert max(map(relative_error, gradients(swapped).values(), gradients(original).values())) < 1e-4


def test_a_replica_as_data_parallel_makes_it_runs_on_its_own_weights():
    def replica(module, source):
        twin = module._replicate_for_data_parallel()
        twin._modules = {name: replica(child, source._modules[name]) for name, child in module._modules.items()}
        for name, parameter in source._parameters.items():
            setattr(twin, name, parameter * 1)
        return twin

    swapped, other, inputs = bert_engine.replace_layers(tiny()), tiny(), batch()
    assert relative_error(replica(swapped, other)(**inputs).logits, other(**inputs).logits) < 1e-5


@BOTH_KINDS
def test_compiles_as_one_graph(device, family):
    original, swapped = with_swapped(tiny(family).to(device))
    swapped.compile(fullgraph=True, backend="aot_eager")
    assert_same(original, swapped, batch(device=device))


@pytest.mark.parametrize("in_place", [True, False])
def test_layers_compiled_one_by_one_share_one_compilation(device, in_place):
    original, swapped = with_swapped(tiny(num_hidden_layers=4).to(device))
    layers, counter = swapped.bert.encoder.layer, CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    for index, layer in enumerate(layers):
        if in_place:
            layer.compile(backend=counter, fullgraph=True)
        else:
            layers[index] = torch.compile(layer, backend=counter, fullgraph=True)
    inputs = batch(device=device)
    assert relative_error(swapped(**inputs).logits, original(**inputs).logits) < 1e-5
    assert counter.frame_count == 1


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_gradient_checkpointing_recomputes_each_layer_with_its_own_key(device, compiler, monkeypatch):
    model, keys, make_call = (
        bert_engine.replace_layers(tiny(dropout=0.1, use_cache=False).to(device)),
        [],
        compiled._call,
    )

    def recording(call):
        keys.append(call.dropout_key.item())
        return make_call(call)

    monkeypatch.setattr(compiled, "_call", recording)
    model.gradient_checkpointing_enable()
    torch.compiler.reset()
    torch.compile(model, backend=compiler, fullgraph=True)(**batch(device=device)).loss.backward()
    first, second = keys[:2]
    assert first != second
    assert sorted(keys[2:]) == sorted([first, second] * 2)  # once to recompute, and once for backward


@pytest.mark.filterwarnings("ignore")
def test_tracing_is_refused_by_name(device):
    model, inputs = bert_engine.replace_layers(tiny().to(device)), batch(device=device)
    with pytest.raises(RuntimeError, match="cannot record bert-engine's layer"):
        torch.jit.trace(model, (inputs["input_ids"], inputs["attention_mask"]), strict=False)


def test_a_hook_on_every_module_sees_padded_states():
    def add_first_row(module, args, output):
        return output + output[:, :1] if type(module).__name__ == "BertLayer" else None

    with torch.nn.modules.module.register_module_forward_hook(add_first_row):
        assert_same(*with_swapped(tiny()), batch())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_engine_trains_it_and_sets_its_options(device, precision):
    config = {"device": device.type, "precision": precision, "optimizer": {"lr": 1e-3}}
    original, swapped = with_swapped(tiny())
    trainers = [
        bert_engine.initialize(original, config),
        bert_engine.initialize(swapped, {**config, "gelu_checkpoint": True}),
    ]
    assert swapped.bert.encoder.layer[1]._fused.handle.config.gelu_checkpoint
    inputs, losses = batch(), []
    for trainer in trainers:
        for _ in range(4):
            loss = trainer(**inputs).loss
            trainer.backward(loss)
            trainer.step()
            losses.append(loss.item())
    assert losses[3] < 0.9 * losses[0]
    assert losses[4:] == pytest.approx(losses[:4], rel=1e-4 if precision == "fp32" else 3e-2)


@BOTH_KINDS
def test_sentence_transformer(tmp_path, family):
    import sentence_transformers

    save_tiny_model(tmp_path, family)
    model, texts = sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu"), ["a b c a b", "c"]
    expected = model.encode(texts, convert_to_tensor=True)
    assert bert_engine.replace_layers(model) is model
    assert relative_error(model.encode(texts, convert_to_tensor=True), expected) < 1e-5
    assert not model(model.preprocess(texts))["token_embeddings"][1, -1].any()
