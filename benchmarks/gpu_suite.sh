#!/usr/bin/env bash
# Three pieces that check, time and tune the GPU kernels. Each stands alone on a bare machine with no network,
# ends within 8 minutes, and goes on after a failure. It installs nothing.
#
#   benchmarks/gpu_suite.sh first [NW_UCLA]  full-size tests; ours against eager; a training run; profile; all tests
#   benchmarks/gpu_suite.sh peers            the training step against every peer, then inference
#   benchmarks/gpu_suite.sh tiles            the tile sweep for training; ours before and after it
#
# NW_UCLA is the data set's folder, or a tar archive of that folder (default: build/nw_ucla.tar.xz). Where it is
# missing, the run trains on synthetic clips. A piece leaves at most four files in the folder $OUT (default:
# benchmarks/results/gpu): PIECE.txt has every step's output, and PIECE.csv the timings.
# DEVICE=cpu rehearses a piece at a small size, without the steps that only a GPU can take.
# For a slow machine, STRETCH=3 triples every time limit.
set -uo pipefail
piece=${1:-}
checkout=$(realpath "$(dirname "$0")/..")
data=$(realpath -m "${2:-$checkout/build/nw_ucla.tar.xz}")
out=$(realpath -m "${OUT:-$checkout/benchmarks/results/gpu}")
python=${PYTHON:-python}
device=${DEVICE:-cuda}
stretch=${STRETCH:-1}
deadline=460 # seconds; a step that is cut off has 10 more to end
if [[ ! $piece =~ ^(first|peers|tiles)$ || ! $device =~ ^(cuda|cpu)$ ]]; then
  echo "usage: [DEVICE=cpu] $0 first [NW_UCLA] | peers | tiles" >&2
  exit 2
fi
mkdir -p "$out" && cd "$checkout" || exit 2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PYTHONUNBUFFERED=1 PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH} ASTM_FAST_CACHE=$work/cache
log=$out/$piece.txt summary=$work/summary
: >"$log"
rm -f "$out/$piece.csv"
pytest=("$python" -m pytest -p no:cacheprovider -p no:benchmark)

if [[ $device == cuda ]]; then
  backend=triton target=(--targets this --launchers) size=() cases=() epochs=() tests='triton or gpu'
else
  backend=cpu target=(--targets 90) size=(--preset small --frames 8 --dtype float32 --seconds 0)
  cases=(--cases train-2 --preset shallow) epochs=(--epochs 1) tests='gpu or test_plans'
fi

# step NAME SECONDS COMMAND...: runs for at most that long, into $work/NAME.txt and then the log.
step() {
  local name=$1 start=$SECONDS limit=$(($2 * stretch)) left=$((deadline * stretch - SECONDS)) result=ok
  shift 2
  if ((left <= 0)); then
    result="not run: no time was left"
  else
    # An interrupt, because pytest then still prints its failures.
    timeout --signal INT --kill-after 10 $((limit < left ? limit : left)) "$@" >"$work/$name.txt" 2>&1 </dev/null
    case $? in
      0) ;;
      124 | 137) result="cut off" ;;
      *) result="failed" ;;
    esac
    { printf '\n===== %s: %s\n' "$name" "$result" && cat "$work/$name.txt"; } >>"$log"
    [[ $result == ok ]] || tail -n 8 "$work/$name.txt" | cut -c 1-200
  fi
  printf '%-16s %4d s  %s\n' "$name" $((SECONDS - start)) "$result" | tee -a "$summary"
  [[ $result == ok ]]
}

# gpu_step NAME SECONDS COMMAND...: a step that a rehearsal leaves out.
gpu_step() {
  if [[ $device == cuda ]]; then
    step "$@"
  else
    printf '%-16s %4d s  needs a GPU\n' "$1" 0 | tee -a "$summary"
  fi
}

# compare NAME SECONDS OPTION...
compare() {
  step "$1" "$2" "$python" -m benchmarks.gpu_comparison --device "$device" --output "$out/$piece.csv" \
    "${size[@]}" "${@:3}"
  grep -sE '^(train|infer)-' "$work/$1.txt"
}

# compile WORKLOAD... [OPTION]: on every core, where a model's first step would take one kernel after the other.
compile() {
  [[ $device == cpu ]] && set -- single
  step compile 120 "$python" -m benchmarks.gpu_compile "${target[@]}" --dtypes bfloat16 --workloads "$@"
}

# build [PREFIX]: the extensions. The Triton kernels need none, but the CPU's kernels and the batches do.
build() {
  step build 180 "$@" "$python" setup.py build_ext --inplace
}

# accuracy NAME: the full-size step against float32.
accuracy() {
  step "$1" 120 "${pytest[@]}" -q -s tests/kernels/test_full_size.py -k "as_close_to_float32 and $device"
  grep -s '^errors' "$work/$1.txt"
}

# repeats NAME: 100 full-size steps give the same bits.
repeats() {
  gpu_step "$1" 90 "${pytest[@]}" -v tests/kernels/test_full_size.py -m gpu -k 'not as_close_to_float32'
}

# The default training run, with the back end named, so that a fallback is an error.
train() {
  local name=nw-ucla
  if [[ -f $data ]]; then # Python unpacks it, because a bare machine may lack xz
    step unpack 30 "$python" -m tarfile --extract "$data" "$work/data" && data=$(echo "$work"/data/*)
  fi
  if [[ ! -d $data ]]; then
    echo "There is no NW-UCLA at $data. Synthetic clips take its place; their score says nothing." | tee -a "$log"
    name=synthetic data=:synthetic:
  fi
  step "$name" 150 env ASTM_FAST_BACKEND="$backend" "$python" -m astm_fast train "$data" --out "$work/run" \
    --no-report --device "$device" "${epochs[@]}" &&
    tail -n 4 "$work/$name.txt" && cp "$work/run/scores.json" "$work/run/metrics.csv" "$out"
}

# A rehearsal times the CPU's kernels, so there the build comes first.
[[ $device == cpu ]] && build
step machine 30 "$python" -m astm_fast info
case $piece in
  first)
    [[ $device == cuda ]] && build nice &
    compile train infer ctrgcn stgcnpp --default-run
    accuracy accuracy
    repeats repeats
    wait # nothing is timed while the build runs
    compare against-eager 80 --cases train-32 --contenders ours eager channels-last --rehearsal skip
    train
    # What a test has compiled before it was cut off is in Triton's cache by now.
    grep -q '^accuracy .*cut off$' "$summary" && accuracy accuracy-again
    grep -q '^repeats .*cut off$' "$summary" && repeats repeats-again
    gpu_step profile 50 "$python" -m benchmarks.gpu_profile --workloads train infer
    step tests "$deadline" env OMP_NUM_THREADS=1 "${pytest[@]}" -v -n auto --maxprocesses 12 \
      -k "($tests) and not test_full_size"
    ;;
  peers)
    compile train infer single
    compare comparison "$deadline" "${cases[@]}" --rehearsal-limit $((270 * stretch))
    ;;
  tiles)
    compile train
    compare before 60 --cases train-32 --contenders ours --rehearsal skip
    cp kernels/tiles.json "$out/tiles.json"
    # It stops in time for the three steps that judge its table. Every entry that it has swept is kept.
    gpu_step sweep $((deadline - 110 - SECONDS / stretch)) "$python" -m benchmarks.gpu_tiles --workloads train \
      --output "$out/tiles.json"
    export ASTM_FAST_TILES=$out/tiles.json
    compare after 60 --cases train-32 --contenders ours --rehearsal skip
    accuracy accuracy
    repeats repeats
    ;;
esac

printf '\nResults are in %s\n' "$out"
printf '\n===== summary\n' >>"$log"
tee -a "$log" <"$summary"
! grep -qvE ' (ok|needs a GPU)$' "$summary"
