#!/usr/bin/env bash
# RDMA CM between the host and a Linux guest. The cases that need no guest run in verbs.sh.
set -euo pipefail

cargo test --workspace --test host_verbs -- --ignored cm_guest::
