#!/usr/bin/env bash
# Runs poke scripts with --pci inside a QEMU guest, and replays what the server recorded of them.
# Then builds, loads and debugs the skeleton module. CI has no kernel of its own to boot.
set -euo pipefail

cargo test --workspace --test scripts -- --ignored --nocapture --skip own_kernel
