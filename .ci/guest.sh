#!/bin/bash
# Debian guests under QEMU, with our module and provider on the oldest and the newest kernel; then DKMS.
set -euo pipefail

shellcheck tools/guest/boot/*.sh tools/linux/bin/* tests/tests/linux_guest/*.sh
# Only the tests get these variables, since cargo would build some crates again if it saw CFLAGS.
runner='target."cfg(unix)".runner = ["env", "KCFLAGS=-Werror", "CFLAGS=-O2 -g -Werror"]'
cargo --config "$runner" test --workspace --tests -- --ignored --nocapture linux_guest

# DKMS, in folders of its own, against the 6.1 headers that the tests have just fetched.
cache=${EHCA_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ehca}/guest
headers=$(find "$cache"/kernel-????????/usr/src -maxdepth 1 -name 'linux-headers-6.1.*-amd64' -print -quit)
release=${headers##*linux-headers-}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$scratch"/{dkms,"lib/modules/$release"}
make -s -C tools/linux dkms-source DESTDIR="$scratch"
PATH=$PATH:/usr/sbin dkms install --no-depmod "ehca/$(sed -n 's/^PACKAGE_VERSION=//p' tools/linux/dkms.conf)" \
	-k "$release" --kernelsourcedir "$headers" --dkmstree "$scratch/dkms" \
	--sourcetree "$scratch/usr/src" --installtree "$scratch/lib/modules"
find "$scratch/lib/modules/$release/updates" -name ib_ehca.ko | grep .
