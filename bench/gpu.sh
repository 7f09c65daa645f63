#!/usr/bin/env bash
# Every GPU test and benchmark, offline, on random weights, with latentfuse installed. Writes the figures to a JSON file.
# The tests of draft heads also need `pip install --no-deps dflash`, and are skipped without it.
# usage: bench/gpu.sh [FILE]
set -euo pipefail
figures=$(realpath -m "${1:-$(dirname "$0")/results/gpu.json}")
cd "$(dirname "$0")/.."
mkdir -p "$(dirname "$figures")"
export HF_HUB_OFFLINE=1
python3 -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "no CUDA device was found")'

status=0
# Most of the tests' time is Triton compiling, which the workers share.
python3 -m pytest -q -n auto --maxprocesses 14 -m "not weights" tests/{kernels,engine,methods,accelerate_model} \
    tests/evaluation/test_check.py --deselect tests/kernels/test_gpu_builds.py || status=$?
if command -v compute-sanitizer >/dev/null; then
    # Without torch's caching allocator, so that a read past a tensor is a read past an allocation.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
        python3 -m pytest -q tests/kernels/test_{ops,expert_ops,packed_ops,hybrid_ops}.py -k triton || status=$?
fi
python3 -m pytest -q -s -m gpu bench --benchmark-quiet --benchmark-json "$figures" || status=$?
exit $status
