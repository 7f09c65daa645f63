#!/usr/bin/env bash
# Runs the CPU kernels' tests under AddressSanitizer and UBSan, for each instruction set that this machine runs.
# It needs GCC, and builds in a copy. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -r kernels/latentfuse_kernels "$copy"
rm -f "$copy"/*/_native*.so

flags="-fsanitize=address,undefined -fno-sanitize-recover=all -fopenmp -fPIC"
include=$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')
basename -s .cpp csrc/*.cpp | xargs -P "$(nproc)" -I{} \
    g++ -std=c++17 -O1 -g1 -ffp-contract=off -fno-strict-aliasing $flags -I"$include" -c csrc/{}.cpp -o "$copy/{}.o"
g++ -shared $flags "$copy"/*.o -o "$copy/latentfuse_kernels/_native.abi3.so"

# Python itself is not instrumented, so the runtime is loaded first, with the C++ library whose exceptions it wraps.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
    PYTHONPATH="$copy" python3 -m pytest --capture=sys tests/kernels/test_{cpu_*,ops,*_ops}.py \
    -k "test_cpu or avx or portable" "$@"
