#!/bin/sh
# Runs the parts of a bundle on a GPU server.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
export TILETUNE_TEST_PYTHON="${TILETUNE_TEST_PYTHON:-python3}"
part=${1:-help}
[ $# -eq 0 ] || shift

case "$part" in
  tests)
    "$here/gpu-library-tests" --ignored "$@"
    exec "$here/gpu-tests" --ignored --test-threads 4 "$@"
    ;;
  native) exec "$here/bench-native" --tables "$here/configs" --sglang-lora-tables "$here/sglang-lora" "$@" ;;
  speed) exec "$here/bench-speed" --landscapes "$here/landscapes" "$@" ;;
  cpu) exec "$here/bench-cpu-moe" "$@" ;;
  examples)
    for example in "$here"/example-*; do
      echo "== ${example##*/}"
      "$example"
    done
    ;;
  *)
    cat >&2 <<USAGE
$here/tiletune ...   the tuner itself
$0 tests [FILTER]    the GPU tests
$0 speed [ARGS]      how long tuning takes, and how good its choices are
$0 native [ARGS]     the native GPU kernels beside the engines' and cuBLAS
$0 cpu [ARGS]        the CPU layer's benchmark
$0 examples          every example

tests, speed and native read the engines' unpacked wheels from the folder in TILETUNE_TEST_ENGINES.
USAGE
    exit 2
    ;;
esac
