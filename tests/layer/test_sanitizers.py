"""compute-sanitizer on small runs with ragged lengths. Each tensor is an allocation of its own, so overruns show."""

import os
import shutil
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]

PROGRAM = """
import torch
from tests.layer.reference import make_layer, offsets, random_input

lengths = [3, 0, 530, 70, 129]
for hidden, dtype, pre in [(128, "bf16", False), (64, "fp16", True), (38, "fp32", False)]:
    layer = make_layer("cuda", hidden, dtype=dtype, dropout=0.1, pre_layer_norm=pre)
    layer(random_input(layer, sum(lengths)), causal=pre, cu_seqlens=offsets(lengths, "cuda")).sum().backward()
    layer(random_input(layer, 2, 67), torch.rand(2, 67, device="cuda") > 0.3).sum().backward()
torch.cuda.synchronize()
print("finished")
"""


def report_of(tool):
    command = ["compute-sanitizer", "--tool", tool, "--print-limit", "0", sys.executable, "-c", PROGRAM]
    done = subprocess.run(
        command, env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0 and "finished" in done.stdout, done.stdout[:5000] + done.stderr[:2000]
    return done.stdout


def test_memcheck_is_clean():
    report = report_of("memcheck")
    assert "ERROR SUMMARY: 0 errors" in report, report[:10000]


def test_racecheck_finds_nothing_in_our_kernels():
    """It has things to say of cuBLAS's, and telling it to skip those makes it crash in them."""
    report = report_of("racecheck")
    assert "RACECHECK SUMMARY" in report
    ours = [line for line in report.splitlines() if "engine::" in line]
    assert not ours, "\n".join(ours[:40])
