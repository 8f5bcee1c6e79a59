"""The norm kernels of a ModernBERT layer on a GPU, beside a plain copy of as many bytes.

python -m benchmarks.norm
"""

import argparse

import torch

import bert_engine
from benchmarks.kernels import ceilings, kernel_times, launch_one_by_one
from benchmarks.options import forward_and_backward
from benchmarks.timing import hardware, print_header, print_row

# For each token and hidden unit. Forward reads fp32 and writes bf16. Backward reads bf16 and two of fp32, and writes
# one of each.
BYTES = {"norm_forward": 6, "norm_backward": 16}


def modern_layer(hidden: int) -> bert_engine.TransformerLayer:
    flags = dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias"), False)
    flags |= dict.fromkeys(("pre_layer_norm", "fp32_residual"), True)
    rates = dict.fromkeys(("attn_dropout_ratio", "hidden_dropout_ratio"), 0)
    sizes = {"hidden_size": hidden, "heads": hidden // 64, "intermediate_size": hidden * 3 // 2, "window": 64}
    return bert_engine.create_layer(
        {**flags, **rates, **sizes, "activation": "geglu", "rotary_theta": 1e4, "dtype": "bf16"}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, nargs="+", default=[512, 768, 1024])
    options = parser.parse_args()
    launch_one_by_one()
    _, bandwidth = ceilings()
    print(f"{hardware(torch.device('cuda'))}; 32,768 tokens; a copy runs at {bandwidth / 1e6:.2f} TB/s\n")
    print_header(["Hidden", "Kernel", "Microseconds", "A copy", "Copy / time"])
    for hidden in options.hidden:
        x = torch.randn(32, 1024, hidden, device="cuda", requires_grad=True)
        stack = torch.nn.Sequential(modern_layer(hidden), modern_layer(hidden)).cuda()
        launches = kernel_times(forward_and_backward(stack, x), repeats=30)
        for kernel, size in BYTES.items():
            # The second is between the blocks; backward, the first only rounds the output's gradient.
            time = [time for name, time in launches if kernel in name][1]
            copy = size * x.numel() / bandwidth
            print_row([hidden, kernel, f"{time:.1f}", f"{copy:.1f}", f"{copy / time:.0%}"])


if __name__ == "__main__":
    main()
