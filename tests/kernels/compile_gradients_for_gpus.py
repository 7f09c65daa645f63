"""As compile_for_gpus.py, for the kernels that only gradients launch.

python compile_gradients_for_gpus.py 80,120 bfloat16,float16 Qwen3-8B:9,256 OLMo-2-1124-7B:9
"""

import re
import sys
from itertools import product
from pathlib import Path

import compile_for_gpus
import torch

from latentfuse.model.decoder import INPUTS
from latentfuse.model.mixers import mix
from latentfuse_kernels.arguments import DeltaNet, Layout
from latentfuse_kernels.backward import gradient_ops_for
from latentfuse_kernels.gpu import backward

SOURCES = "".join(path.read_text() for path in Path(backward.__file__).parent.glob("*.py"))
KERNELS = set(re.findall(r"^ +(_\w+)\[", SOURCES, re.MULTILINE))


def launch_passes(step_ops, decoder, rows):
    def floats(*size):
        return torch.empty(size, device="meta")

    def attend(index, layer, x):
        kv = floats(2, decoder.spec.kv_heads, 1000, decoder.spec.head_dim).to(x.dtype)
        return mix(ops, x, layer, floats(1) if isinstance(layer, DeltaNet) else kv, layout)

    ops, ints = gradient_ops_for(step_ops), floats(rows).int()
    layout = Layout(*[ints] * 5, plan_words=ints, walks=ints)
    ops.kept = []
    decoder.forward(floats(rows, decoder.spec.hidden), ops, attend)
    decoder.backward(floats(rows, decoder.spec.vocabulary), ops, ops.kept, layout, rows, INPUTS, lambda *_: None)


if __name__ == "__main__":
    cards, dtypes, *models = sys.argv[1:]
    compile_for_gpus.launch_everything, names = launch_passes, f"^({'|'.join(KERNELS)})$"
    pairs = product(map(int, cards.split(",")), dtypes.split(","))
    fits = [compile_for_gpus.compile_steps(*pair, models, names) for pair in pairs]
    sys.exit(not all(fits))
