#!/bin/bash
# Run on the host, in an empty tree: lays out a kernel that the user has built as one of Debian's is.
set -euo pipefail
root=$1 build=$2 release=$3
modules=lib/modules/$release
unset MAKEFLAGS

cp "$build/arch/x86/boot/bzImage" vmlinuz
make -s -C "$build" modules_install INSTALL_MOD_PATH="$PWD" INSTALL_MOD_STRIP=1 DEPMOD=true \
	CONFIG_MODULE_SIG_ALL= CONFIG_MODULE_COMPRESS_{ALL,GZIP,XZ,ZSTD}=
rm -f "$modules"/{build,source}
mkdir -p "$modules/kernel" usr/src compiler
"$root/opt/kmod" depmod -b . "$release"
ln -s "$build" "usr/src/linux-headers-$release"
printf '#!/bin/sh\nexec gcc "$@"\n' >compiler/cc
chmod +x compiler/cc
