#!/usr/bin/env bash
# Builds, tests, tunes and measures on a GPU, with no network. Each piece can be run alone.
#
#   benchmarks/gpu_suite.sh [build] [test] [tiles] [more-tiles] [profile] [compare]    (default: all, in order)
#
# Results go to $RESULTS. The tile pieces rewrite kernels/tiles.json, so run `test` again after them.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONUNBUFFERED=1
python=${PYTHON:-python}
results=${RESULTS:-benchmarks/results}
mkdir -p "$results"

sweep() {
  "$python" -m benchmarks.gpu_tiles --output kernels/tiles.json "$@" | tee -a "$results/gpu_tiles.txt"
}

pieces=("$@")
((${#pieces[@]})) || pieces=(build test tiles more-tiles profile compare)
for piece in "${pieces[@]}"; do
  case $piece in
    build) "$python" -m pip install --no-index --no-build-isolation --no-deps -e . ;;
    test)
      "$python" -m astm_fast check
      OMP_NUM_THREADS=1 "$python" -m pytest -q -n auto --maxprocesses 12 -k 'triton or gpu'
      ;;
    tiles) sweep --workloads train infer single ;;
    more-tiles)
      sweep --workloads agcn --keys '^(taps|pairs)'
      sweep --workloads small --keys '(_input|_weight|_activated|^mix|^aggregate|^branches) .*few'
      sweep --workloads float32
      ;;
    profile) "$python" -m benchmarks.gpu_profile --workloads train infer single | tee "$results/gpu_profile.txt" ;;
    compare) "$python" -m benchmarks.gpu_comparison --output "$results/gpu.csv" ;;
    *) echo "unknown piece: $piece" >&2 && exit 2 ;;
  esac
done
