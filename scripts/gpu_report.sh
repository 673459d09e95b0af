#!/usr/bin/env bash
# Runs the device tests and the benchmark on this machine's GPU, and writes what happened to gpu-report.txt.
# A part that fails does not stop the others.
set -uo pipefail
cd "$(dirname "$0")/.."
device=${1:-cuda}

part() {
    printf '\n== %s\n' "$*"
    ".venv/bin/$1" "${@:2}" || failed=1
}

{
    failed=0
    git describe --always --dirty
    .venv/bin/python -m torch.utils.collect_env
    part python -c "import torch; print(torch.ones(1, device='$device'))"
    [ "$failed" = 0 ] || { echo "torch cannot use $device here. Please send us gpu-report.txt."; exit 1; }
    part pytest tests/device --device "$device" -q --tb=short -n 2
    part pytest -m gpu -q --tb=short
    part python -m benchmarks gpu --rounds 3
    printf '\nThis took %d seconds. Please send us gpu-report.txt.\n' "$SECONDS"
    exit "$failed"
} 2>&1 | tee gpu-report.txt
