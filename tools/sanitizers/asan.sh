#!/usr/bin/env bash
# Runs a test that was built with AddressSanitizer and UBSan.

# gRPC, Protobuf and abseil come prebuilt. They do not mark their containers and arenas as the
# headers that we compile do, and they keep their global state to the end.
export ASAN_OPTIONS=detect_leaks=0:detect_container_overflow=0:allow_user_poisoning=0
# train_test counts allocations with an operator new of its own.
ASAN_OPTIONS+=:alloc_dealloc_mismatch=0
# A test crashes a plugin with SIGBUS, and expects the signal rather than a report.
ASAN_OPTIONS+=:handle_sigbus=0
export UBSAN_OPTIONS=print_stacktrace=1
exec "$@"
