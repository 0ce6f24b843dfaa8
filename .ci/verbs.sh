#!/bin/bash
# Stock verbs programs under `ehca exec`. The tests run them as nobody if this runs as root.
set -euo pipefail

# The Python tests ship as documentation, which slim images do not install.
if [[ ! -e /usr/share/doc/rdma-core/tests/run_tests.py ]]; then
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    (cd "$scratch" && apt-get download -qq python3-pyverbs && dpkg-deb -x ./*.deb .)
    chmod -R a+rX "$scratch"
    export RDMA_CORE_TESTS=$scratch/usr/share/doc/rdma-core/tests
fi

cargo test --workspace --lib -- --ignored abi::layout_test

# The guests and the subnet have checks of their own, and `current` needs programs that Debian does not have.
skips=(--skip guest:: --skip diagnostics:: --skip opensm:: --skip current::)
as_tested=(setpriv --reuid 65534 --regid 65534 --clear-groups)
if ((EUID != 0)); then
    echo "Skipping the tests that need root."
    skips+=(--skip process::root::)
    as_tested=()
fi
if ! "${as_tested[@]}" unshare -Urnpf --mount-proc true; then
    echo "Skipping the tests that need user namespaces."
    skips+=(--skip process::namespaces::)
fi
cargo test --workspace --test host_verbs -- --ignored "${skips[@]}" --test-threads 1
