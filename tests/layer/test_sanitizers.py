"""compute-sanitizer on small runs with ragged lengths. Each tensor is an allocation of its own, so overruns show."""

import os
import shutil
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.usefixtures("hopper_if_on_a_gpu"),
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]

LAYERS = """
import torch
import bert_engine
from bert_engine.layer import fp8
from bert_engine.layer.packing import packed_states, packing_of, padded_states
from tests.layer.reference import MODERN, make_layer, offsets, random_input

lengths = [3, 0, 530, 70, 129]
for hidden, dtype, pre in [(128, "bf16", False), (64, "fp16", True), (38, "fp32", False)]:
    layer = make_layer("cuda", hidden, dtype=dtype, dropout=0.1, pre_layer_norm=pre)
    layer(random_input(layer, sum(lengths)), causal=pre, cu_seqlens=offsets(lengths, "cuda")).sum().backward()
    layer(random_input(layer, 2, 67), torch.rand(2, 67, device="cuda") > 0.3).sum().backward()
    rows = torch.tensor([731, 4, 4], device="cuda")
    layer(random_input(layer, sum(lengths)), cu_seqlens=offsets(lengths, "cuda"), rows=rows).sum().backward()
for hidden, window in [(128, None), (128, 64), (48, 5)]:
    layer = make_layer("cuda", hidden, dtype="bf16", **{**MODERN, "intermediate_size": 200, "window": window})
    layer(random_input(layer, sum(lengths)), cu_seqlens=offsets(lengths, "cuda")).sum().backward()
own = {"frequencies": torch.rand(12, device="cuda"), "cu_seqlens": offsets(lengths, "cuda")}
layer(random_input(layer, sum(lengths)), **own).sum().backward()
fp8.LEAST_WORK = 0
passes = {"hidden_size": 1040, "heads": 52, "gelu_checkpoint": True, "rates": {"activation_dropout": 0.1}}
turned = {**MODERN, "hidden_size": 96, "normalize_invertible": True}
for fields in (passes, {**MODERN, **passes}, turned, {}, MODERN):
    layer = make_layer("cuda", dtype="bf16", fp8=True, intermediate_size=208, **fields)
    layer(random_input(layer, sum(lengths)), cu_seqlens=offsets(lengths, "cuda")).sum().backward()
trainer = bert_engine.initialize(layer, {"precision": "fp8", "optimizer": {"name": "muon"}})
trainer.train_step(lambda x: layer(x).square().mean(), torch.randn(2, 1100, 128))
layer = make_layer("cuda", 264, heads=3, dtype="bf16", dropout=0.1)
x = random_input(layer, 13, 129).float()
packing = packing_of((torch.rand(13, 129) > 0.1).numpy(), x.device)
with torch.autocast("cuda", torch.bfloat16):
    rows = layer.float()(packed_states(x, packing), cu_seqlens=packing.cu_seqlens)
padded_states(rows, packing, torch.float32).sum().backward()
torch.cuda.synchronize()
print("finished")
"""


# No cuBLAS here: racecheck takes minutes over its kernels, and crashes in them if it is told to skip them. The layer
# has just enough tokens for every product to be ours.
KERNELS = """
import itertools
import torch
from bert_engine.layer import fp8
from bert_engine.native import extension
from bert_engine.ops.norm import layer_norm
from tests.layer.reference import MODERN, make_layer, offsets, random_input

native, key, lengths = extension(), torch.tensor([7], device="cuda"), [3, 0, 530, 70, 129]
cases = [(2, 64, torch.bfloat16), (1, 32, torch.float16), (1, 128, torch.float16), (1, 20, torch.float32)]
for (heads, head_size, dtype), options in itertools.product(cases, [(None, 0), (64, 1e4)]):
    qkv = torch.randn(1, sum(lengths), 3 * heads * head_size, device="cuda", dtype=dtype)
    attention = native.Attention(heads, 0.1, key, offsets(lengths, "cuda"), *options)
    output, log_sum_exp = attention.forward(qkv)
    attention.backward(torch.randn_like(output), qkv, output, log_sum_exp, True)
layer = make_layer("cuda", 64, 1, dtype="bf16", rotary_theta=1e4, window=64, activation="geglu", intermediate_size=72)
with torch.no_grad():
    layer(random_input(layer, 44, 64))
fp8.LEAST_WORK = 0
for sizes, fields in [((64, 1), {}), ((64, 1), MODERN), ((48, 1), MODERN), ((1040, 10), {"gelu_checkpoint": True})]:
    layer = make_layer("cuda", *sizes, dtype="bf16", fp8=True, intermediate_size=208, **fields).requires_grad_(False)
    layer(random_input(layer, 2, 70 if sizes[0] <= 64 else 3)).sum().backward()
for columns in (128, 1100):
    x, weight = (torch.randn(rows, columns, device="cuda", requires_grad=True) for rows in (21, 2))
    layer_norm(x, *weight, 1e-5).sum().backward()
for side in (264, 384):
    a, addend = (torch.randn(2, side, width, device="cuda").bfloat16() for width in (72, side))
    native.symmetric_product(torch.empty_like(addend), a, addend, alpha=2, beta=3)
    native.batched_product(torch.empty_like(addend), a, a.mT.contiguous(), addend, alpha=2, beta=3)
torch.cuda.synchronize()
print("finished")
"""


# DeBERTa's layer and Qwen3's. They call cuBLAS, so this is not for racecheck.
FAMILIES = """
import os
import torch
from tests.layer.reference import make_layer, offsets, random_input
from tests.layer.test_heads import QWEN

lengths = [3, 0, 200, 70]
starts = offsets(lengths, "cuda")
for hopper, dtype, head_size in [("1", "bf16", 64), ("0", "fp16", 40), ("1", "fp32", 20)]:
    os.environ["BERT_ENGINE_HOPPER"] = hopper
    relative = {"position_buckets": 8, "max_relative_positions": 20, "intermediate_size": 64}
    layer = make_layer("cuda", 64, 1, 0.1, dtype=dtype, head_size=head_size, **relative)
    table = torch.randn(16, 64).to(layer.attn_qkvw).requires_grad_()
    layer(random_input(layer, sum(lengths)), cu_seqlens=starts, relative_embeddings=table).sum().backward()
    keep = torch.rand(2, 67, device="cuda") > 0.3
    layer(random_input(layer, 2, 67), keep, relative_embeddings=table).sum().backward()
    layer = make_layer("cuda", **QWEN | {"head_size": 2 * head_size, "heads": 2, "kv_heads": 1}, dtype=dtype)
    layer(random_input(layer, sum(lengths)), causal=True, cu_seqlens=starts).sum().backward()
torch.cuda.synchronize()
print("finished")
"""

# The same two without cuBLAS: on Hopper, with frozen weights, and with enough rows in the batch and in the table.
FAMILY_KERNELS = """
import torch
from tests.layer.reference import make_layer, offsets, random_input
from tests.layer.test_heads import QWEN

lengths = [3, 0, 200, 70, *[64] * 13]
starts = offsets(lengths, "cuda")
relative = {"position_buckets": 560, "max_relative_positions": 600, "intermediate_size": 64}
layer = make_layer("cuda", 64, 1, 0.1, dtype="bf16", **relative).requires_grad_(False)
table = torch.randn(1120, 64).to(layer.attn_qkvw).requires_grad_()
layer(random_input(layer, sum(lengths)), cu_seqlens=starts, relative_embeddings=table).sum().backward()
for head_size in (64, 128):
    layer = make_layer("cuda", **QWEN | {"head_size": head_size, "heads": 2, "kv_heads": 1}, dtype="bf16")
    layer(random_input(layer, sum(lengths)), causal=True, cu_seqlens=starts).sum().backward()
torch.cuda.synchronize()
print("finished")
"""


@pytest.mark.parametrize(
    ("options", "program"),
    [
        (["memcheck"], LAYERS),
        (["racecheck"], KERNELS),
        (["memcheck"], FAMILIES),
        (["racecheck"], FAMILY_KERNELS),
    ],
    ids=["memcheck", "racecheck", "memcheck-families", "racecheck-families"],
)
def test_a_small_run_is_clean(options, program):
    command = ["compute-sanitizer", "--tool", *options, "--error-exitcode", "9", sys.executable, "-c", program]
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "finished" in done.stdout, done.stdout[:10000] + done.stderr[:2000]
