#!/usr/bin/env bash
# Checks a wheel on a GPU, and then races it. Each half takes at most ten minutes, and ONLY=check or ONLY=race picks one.
#
#     scripts/check-gpu.sh WHEEL [FOLDER FOR THE LOGS]
#
# It needs NumPy and a CUDA build of PyTorch in $PYTHON (default python3), and compute-sanitizer on the path or in
# $CUDA_HOME/bin. The races also need a C compiler. It installs nothing.
# Every stage runs, whatever became of the others.
set -euo pipefail

wheel=${1:?usage: $0 WHEEL [FOLDER FOR THE LOGS]}
root=$(cd "$(dirname "$0")/.." && pwd)
logs=${2:-$root/target/gpu}
python=${PYTHON:-python3}
only=${ONLY:-}
export PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
[[ -f $wheel && ! -f $logs ]] || { echo "Name one wheel, and at most a folder: $*" >&2; exit 2; }
[[ $only =~ ^(check|race|)$ ]] || { echo "ONLY is $only, but must be check or race." >&2; exit 2; }
command -v compute-sanitizer >/dev/null || echo "There is no compute-sanitizer, so its three stages will fail." >&2
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
mkdir -p "$logs"
"$python" -m zipfile -e "$wheel" "$site"
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

# Without a GPU this fails, where the tests would go on under emulation.
"$python" -c 'import torch; print(torch.cuda.get_device_name(), "| PyTorch", torch.__version__, "| cuDNN", torch.backends.cudnn.version())' |
    tee "$logs/machine.txt"

failed=()
# stage NAME SECONDS COMMAND...
stage() {
    local name=$1 seconds=$2 start=$SECONDS status=0
    shift 2
    echo "== $name"
    timeout --kill-after=3 "$seconds" "$@" 2>&1 | tee "$logs/$name.txt" || status=$?
    echo "== $name: exit status $status after $((SECONDS - start)) s of $seconds"
    if ((status)); then failed+=("$name"); fi
}

# The tests assert which path each time loop takes, so a sanitizer that never sees a team of blocks fails its stage.
check() {
    local tests=("$python" -m unittest discover --start-directory "$root/tests/gpu")
    stage tests 130 "${tests[@]}"

    # Without PyTorch's cache, each tensor is an allocation of its own, whose bounds the sanitizer knows.
    # It cannot see an overrun from one part of a call's scratch into the next.
    # PyTorch makes calls that fail by design, and unpad checks all of its own.
    local sanitize=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no)
    sanitize+=(--kernel-name kernel_substring=unpad_)
    stage memcheck 190 "${sanitize[@]}" --tool memcheck "${tests[@]}"
    stage synccheck 90 "${sanitize[@]}" --tool synccheck "${tests[@]}" -k geometry -k Scan -k max_norm
    stage racecheck 160 "${sanitize[@]}" --tool racecheck "${tests[@]}" -k geometry -k Scan
}

race() {
    stage benchmark 150 "$python" "$root/benches/on_gpu.py"
    stage cells 210 "$python" "$root/benches/on_gpu.py" --cells --rounds 3

    # The CPU's engine, since a machine with a GPU has many cores.
    local threads
    for threads in 1 2 4 8 16; do
        if ((threads > $(nproc))); then
            echo "== cpu-$threads: skipped, with $(nproc) cores"
        else
            stage "cpu-$threads" 42 "$python" "$root/benches/race.py" --via lengths --threads "$threads" --rounds 3 \
                tagger word-chars text-gru basic-rnn
        fi
    done
}

[[ $only == race ]] || check
[[ $only == check ]] || race

echo "Logs are in $logs. Failed: ${failed[*]:-nothing}."
((${#failed[@]} == 0))
