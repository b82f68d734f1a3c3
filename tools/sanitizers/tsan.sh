#!/usr/bin/env bash
# Runs a test that was built with ThreadSanitizer.

# These libraries come prebuilt, so it cannot see how they order their own threads' work.
cat >"$TEST_TMPDIR/suppressions" <<'END'
race:libgrpc
race:libgpr
race:libprotobuf
race:libabsl
race:grpc::
race:grpc_core::
race:lockstep::v1::
race:libcares
race:libdnnl
race:libgomp
race:ossl_ht_get
END
# gRPC's threads also hand OpenSSL's objects to each other, and those stacks end inside OpenSSL. The
# back ends' tests use it through our own links, so it stays checked there.
[[ $1 == */backends_test ]] || printf 'race:%s\n' libssl libcrypto >>"$TEST_TMPDIR/suppressions"
export TSAN_OPTIONS="suppressions=$TEST_TMPDIR/suppressions"
# It needs addresses that are less random than newer kernels make them.
exec setarch -R "$@"
