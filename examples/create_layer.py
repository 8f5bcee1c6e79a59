"""One fused layer on a padded batch: with a mask, and then packed, so that no work goes to the padding."""

import torch

import bert_engine

device, dtype = ("cuda", "bf16") if torch.cuda.is_available() else ("cpu", "fp32")
layer = bert_engine.create_layer(bert_engine.TransformerConfig(hidden_size=256, heads=4, dtype=dtype)).to(device)

x = torch.randn(3, 64, 256).to(layer.attn_qkvw)
keep = (torch.arange(64) < torch.tensor([[64], [40], [9]])).to(device)
print(layer.explain(x, keep))

layer(x, keep).square().mean().backward()
print("gradients:", sum(parameter.grad is not None for parameter in layer.parameters()))

layer.eval()
packed, packing = bert_engine.pack(x, keep)
y = bert_engine.unpack(layer(packed, cu_seqlens=packing.cu_seqlens, max_seqlen=packing.max_seqlen), packing)
difference = (y - layer(x, keep))[keep].abs().max().item()
print(f"packed {len(packed)} of {keep.numel()} tokens; largest difference from the masked call: {difference:.1e}")
