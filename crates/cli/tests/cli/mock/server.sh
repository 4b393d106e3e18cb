#!/bin/sh
# Stands in for `vllm` and `sglang`. The test executable does the acting, and gets the arguments one a line.
MOCK_ROLE=server MOCK_ARGUMENTS=$(printf '%s\n' "$@")
export MOCK_ROLE MOCK_ARGUMENTS
exec "$MOCK_EXECUTABLE" --quiet --nocapture --exact mock::the_test_executable_can_act_as_a_child
