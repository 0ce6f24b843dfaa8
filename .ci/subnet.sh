#!/usr/bin/env bash
# InfiniBand's diagnostics and OpenSM under `ehca exec`. The tests run them as nobody if this runs as root.
set -euo pipefail

cargo test --workspace --test host_verbs -- --ignored diagnostics:: opensm::
