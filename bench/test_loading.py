"""The time and the peak memory of loading a checkpoint, each time in a new process. The peak needs Linux."""

import json
import statistics
import subprocess
import sys

import pytest
from measure import SMOL

LOAD = """import json, re, sys, time
import transformers.activations  # which every config class imports
from latentfuse import Engine

def resident(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

before, began = resident("VmRSS"), time.perf_counter()
weights = Engine(sys.argv[1], sys.argv[2], "cpu", kv_tokens=64).checkpoint.decoder.weights
seconds, peak = time.perf_counter() - began, resident("VmHWM") - before
size = weights.step_bytes + (weights.embedding.data is not weights.head.data) * weights.embedding.nbytes
print(json.dumps({"seconds": seconds, "weights MB": size / 1e6, "peak MB": peak / 1e6, "peak / weights": peak / size}))
"""


@pytest.mark.parametrize("dtype", ["auto", "float16", "float32"])
@pytest.mark.parametrize("name", [SMOL["360M"], "HuggingFaceTB/SmolLM3-3B"], ids=["360M", "3B"])
def test_loading(figures, name, dtype):
    def measure():
        runs = [json.loads(subprocess.check_output([sys.executable, "-c", LOAD, name, dtype])) for _ in range(3)]
        return {key: statistics.median(run[key] for run in runs) for key in runs[0]}

    figures(measure)
