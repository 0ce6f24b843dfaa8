#!/bin/bash
# The GPU code, without a GPU: compiles every kernel with NVRTC and for gfx900, and runs the CUDA
# back end's tests against a mock driver that executes the kernels on the CPU.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

python3 -m pip install --quiet --disable-pip-version-check --no-compile --target "$scratch/python" \
    'nvidia-cuda-nvrtc==13.0.*' 'ruff==0.17.*' 'mypy==2.5.*'
shellcheck tools/payload/gpu/check.sh
script=tools/payload/gpu/pytorch_rates.py
"$scratch/python/bin/ruff" check --no-cache $script tests/tests/arrays/against_numpy.py tests/tests/roce/check_crcs.py
PYTHONPATH=$scratch/python python3 -m mypy --strict --ignore-missing-imports --cache-dir /dev/null $script

nvrtc=$(dirname "$(find "$scratch/python" -name libnvrtc.so.13)")
LD_LIBRARY_PATH=$nvrtc cargo test --workspace --test backends -- --ignored kernels::

mock=$scratch/mock
mkdir "$mock"
cp tools/payload/tests/mock-cuda/device.h "$mock"
c++ -std=c++17 -O1 -Wall -Wextra -Werror -shared -fPIC -o "$mock/libcuda.so" \
    tools/payload/tests/mock-cuda/driver.cpp
ln -s libcuda.so "$mock/libnvrtc.so"
export MOCK_CUDA_DIR=$mock LD_LIBRARY_PATH=$mock
cargo test --workspace --test backends -- --ignored cuda::
cargo test --workspace --test over_fabric -- --ignored cuda_trials
cargo test --workspace --test arrays -- --ignored
# Here --backend cuda finds a driver, but one that is too old or has no GPU.
cargo test --workspace --test collectives -- --include-ignored a_driver_older bad_input

# The command for a GPU's machine stops at once, with the reason, where there is none.
cargo build --workspace --example rates
cp "${CARGO_TARGET_DIR:-target}/debug/examples/rates" tools/payload/gpu/check.sh "$scratch"
said=$(CUDA_VISIBLE_DEVICES='' "$scratch/check.sh" 2>&1) || said+=", status $?"
[[ $said == 'rates: the cuda back end is not available: '*'NO_DEVICE, status 2' ]]
