#!/usr/bin/env bash
# Three pieces that check, time and tune the GPU kernels. Each stands alone on a bare machine with no network,
# ends within 8 minutes, and goes on after a failure. It installs nothing.
#
#   benchmarks/gpu_suite.sh first NW_UCLA   full-size tests; ours against eager; real clips; profile; all tests
#   benchmarks/gpu_suite.sh peers           the training step against every peer, then inference
#   benchmarks/gpu_suite.sh tiles           the tile sweep for training; ours before and after it
#
# NW_UCLA is the data set's folder, or a tar archive of it. A piece leaves at most four files in the folder $OUT
# (default: benchmarks/results/gpu): PIECE.txt has every step's output, and PIECE.csv the timings.
# DEVICE=cpu rehearses a piece at a small size; the steps that need a GPU then fail.
set -uo pipefail
piece=${1:-}
data=${2:+$(realpath -m "$2")}
checkout=$(realpath "$(dirname "$0")/..")
out=$(realpath -m "${OUT:-$checkout/benchmarks/results/gpu}")
python=${PYTHON:-python}
device=${DEVICE:-cuda}
deadline=460 # seconds; a step that is cut off has 10 more to end
if [[ ! $piece =~ ^(first|peers|tiles)$ || ($piece == first && ! -e $data) ]]; then
  echo "usage: $0 first NW_UCLA | peers | tiles (NW_UCLA must be an existing folder or tar archive)" >&2
  exit 2
fi
mkdir -p "$out" && cd "$checkout" || exit 2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PYTHONUNBUFFERED=1 PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH} ASTM_FAST_CACHE=$work/cache
log=$out/$piece.txt summary=$work/summary
: >"$log"
rm -f "$out/$piece.csv"

# step NAME SECONDS COMMAND...: runs for at most that long, into $work/NAME.txt and then the log.
step() {
  local name=$1 start=$SECONDS limit=$(($2 < deadline - SECONDS ? $2 : deadline - SECONDS)) result=ok
  shift 2
  if ((limit <= 0)); then
    result="not run: no time was left"
  else
    # An interrupt, because pytest then still prints its failures.
    timeout --signal INT --kill-after 10 "$limit" "$@" >"$work/$name.txt" 2>&1 </dev/null
    case $? in
      0) ;;
      124 | 137) result="cut off" ;;
      *) result="failed" ;;
    esac
    { printf '\n===== %s: %s\n' "$name" "$result" && cat "$work/$name.txt"; } >>"$log"
  fi
  printf '%-14s %4d s  %s\n' "$name" $((SECONDS - start)) "$result" | tee -a "$summary"
}

# compare NAME SECONDS OPTION...
compare() {
  local small=()
  [[ $device == cpu ]] && small=(--preset small --frames 8 --dtype float32 --seconds 0)
  step "$1" "$2" "$python" -m benchmarks.gpu_comparison --device "$device" --output "$out/$piece.csv" \
    ${small[@]+"${small[@]}"} "${@:3}"
  grep -sE '^(train|infer)-' "$work/$1.txt"
}

# On every core, where a model's first step would compile one kernel after the other.
compile() {
  step compile 60 "$python" -m benchmarks.gpu_compile --targets this --dtypes bfloat16 --workloads "$@"
}

repeats() {
  step full-size 90 "$python" -m pytest -q -rs -p no:cacheprovider tests/kernels/test_full_size.py
}

step machine 30 "$python" -m astm_fast info
case $piece in
  first)
    # Only `train` and the tests need the extensions. Nothing is timed until they are built.
    step build 120 "$python" setup.py build_ext --inplace &
    compile train infer clips ctrgcn stgcnpp
    repeats
    wait
    compare against-eager 80 --cases train-32 --contenders ours eager channels-last --rehearsal skip
    if [[ -f $data ]]; then
      mkdir "$work/data" && step unpack 20 tar xf "$data" -C "$work/data" --strip-components 1
      data=$work/data
    fi
    small=()
    [[ $device == cpu ]] && small=(--epochs 1)
    backend=$([[ $device == cpu ]] && echo cpu || echo triton) # named, so that a fallback is an error
    step nw-ucla 150 env ASTM_FAST_BACKEND="$backend" "$python" -m astm_fast train "$data" --out "$work/run" \
      --no-report --device "$device" ${small[@]+"${small[@]}"}
    tail -n 4 "$work/nw-ucla.txt"
    cp "$work/run/scores.json" "$work/run/metrics.csv" "$out"
    step profile 50 "$python" -m benchmarks.gpu_profile --workloads train infer
    selected=$([[ $device == cpu ]] && echo gpu || echo 'triton or gpu')
    step tests "$deadline" env OMP_NUM_THREADS=1 "$python" -m pytest -v -p no:cacheprovider -n auto \
      --maxprocesses 12 -k "($selected) and not test_full_size"
    ;;
  peers)
    compile train infer single
    compare comparison "$deadline" --rehearsal-limit 270
    ;;
  tiles)
    compile train
    compare before 40 --cases train-32 --contenders ours --rehearsal skip
    cp kernels/tiles.json "$out/tiles.json"
    step sweep 310 "$python" -m benchmarks.gpu_tiles --workloads train --output "$out/tiles.json"
    export ASTM_FAST_TILES=$out/tiles.json
    compare after 40 --cases train-32 --contenders ours --rehearsal skip
    repeats
    ;;
esac

printf '\nResults are in %s\n' "$out"
printf '\n===== summary\n' >>"$log"
tee -a "$log" <"$summary"
! grep -qv ' ok$' "$summary"
