"""The time and the peak memory of loading a checkpoint, in a new process. The peak needs Linux."""

import json
import subprocess
import sys

import pytest
from measure import SMOL

# A virtual machine can take seconds to get memory back from its host, so the time is the best of three loads.
LOAD = """import gc, json, re, sys, time
import transformers.activations  # which every config class imports
from latentfuse import Engine

def resident(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

def load():
    gc.collect()
    began = time.perf_counter()
    weights = Engine(sys.argv[1], sys.argv[2], "cpu", kv_tokens=64).checkpoint.decoder.weights
    size = weights.step_bytes + (weights.embedding.data is not weights.head.data) * weights.embedding.nbytes
    return time.perf_counter() - began, size

before = resident("VmRSS")
first, size = load()
peak = resident("VmHWM") - before
seconds = min(first, load()[0], load()[0])
print(json.dumps({"seconds": seconds, "weights MB": size / 1e6, "peak MB": peak / 1e6, "peak / weights": peak / size}))
"""


@pytest.mark.parametrize("dtype", ["auto", "float16"])
@pytest.mark.parametrize("name", [SMOL["360M"], "HuggingFaceTB/SmolLM3-3B"], ids=["360M", "3B"])
def test_loading(figures, name, dtype):
    figures(lambda: json.loads(subprocess.check_output([sys.executable, "-c", LOAD, name, dtype])))
