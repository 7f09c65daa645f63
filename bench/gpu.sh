#!/usr/bin/env bash
# The GPU tests and benchmarks, offline, on random weights, with latentfuse installed.
# The tests of draft heads also need `pip install --no-deps dflash`, and are skipped without it.
#
# usage: bench/gpu.sh [PIECE [PYTEST_OPTION ...]]
# A piece is tests, sanitizer, engine, features or sweep. With none, all of them run in that order.
# The last three are benchmarks. Each writes its figures to PIECE.json in $LATENTFUSE_RESULTS, or in bench/results.
set -euo pipefail
results=$(realpath -m "${LATENTFUSE_RESULTS:-$(dirname "$0")/results}")
cd "$(dirname "$0")/.."
export HF_HUB_OFFLINE=1
python3 -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "no CUDA device was found")'

benchmarks() {
    mkdir -p "$results"
    python3 -m pytest -q -s -m gpu --benchmark-quiet --benchmark-json "$results/$piece.json" "$@"
}

run() {
    piece=$1
    shift
    case $piece in
    tests) # Most of their time is Triton compiling, which the workers share.
        python3 -m pytest -q -n auto --maxprocesses 14 --dist worksteal -m "not weights" \
            tests/{kernels,engine,methods,accelerate_model} tests/evaluation/test_check.py \
            --ignore-glob 'tests/kernels/test_cpu_*' --ignore-glob 'tests/kernels/test_gpu_*' "$@" ;;
    sanitizer) # Without torch's caching allocator, so that a read past a tensor is a read past an allocation.
        PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --target-processes all \
            python3 -m pytest -q -m "not weights" -k triton \
            tests/kernels/test_{ops,backward_ops,expert_ops,packed_ops,hybrid_ops}.py "$@" ;;
    engine) benchmarks bench/test_gpu.py "$@" ;;
    features) benchmarks bench/test_{accelerate,hybrid,latentevolve,taps}.py "$@" ;;
    sweep) benchmarks bench/test_sweep.py "$@" ;;
    *) echo "unknown piece '$piece'; give tests, sanitizer, engine, features or sweep" >&2 && return 2 ;;
    esac
}

if (($#)); then
    run "$@"
else
    status=0
    for piece in tests sanitizer engine features sweep; do run $piece || status=$?; done
    exit $status
fi
