#!/bin/sh
# Stands in for the GPU worker, which gets no arguments, and for Python. The test executable does the acting.
if [ "$2" = lift ] && [ -n "$MOCK_REAL_PYTHON" ]; then
    exec "$MOCK_REAL_PYTHON" "$@"
fi
export MOCK_ROLE="${2:-worker}" MOCK_FUNCTIONS="$5 $6 $7"
exec "$MOCK_EXECUTABLE" --quiet --nocapture --exact mock::the_test_executable_can_act_as_a_child
