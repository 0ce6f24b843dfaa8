#!/bin/bash
# RoCE between network namespaces, and against Soft-RoCE in a guest. The longest tests are left out.
set -euo pipefail

if ! unshare -Urnmpf --mount-proc true; then
    echo "Skipping RoCE, whose tests need user namespaces."
    exit
fi
cargo test --workspace --test roce -- --ignored --skip a_gibibyte --skip soft_roce::stock_ --test-threads 1
