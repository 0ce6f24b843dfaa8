#!/bin/bash
# Run on the host, in a tree that holds the driver's source under usr/src/ehca: builds the module
# and the provider, and installs them where the guest will look.
set -euo pipefail
kernel=$1 root=$2 release=$3 headers=$4
modules=lib/modules/$release libraries=usr/lib/x86_64-linux-gnu
# This may be running under another make, such as cargo's job server.
unset MAKEFLAGS

# Compiled as one file, the module reads the kernel's headers once and takes a tenth of the time.
(cd usr/src/ehca/module && printf '#include "%s"\n' ./*.c >../all.c && mv ../all.c .)
make -C usr/src/ehca CC="$kernel/compiler/cc" ib_ehca-y=all.o \
	KDIR="$kernel/usr/src/linux-headers-$release" CONFIG_DEBUG_INFO= CONFIG_DEBUG_INFO_BTF_MODULES=
install -D -m 644 -t "$modules/updates" usr/src/ehca/module/ib_ehca.ko
rm usr/src/ehca/module/all.c
ln -s "$kernel/$modules/kernel" "$modules"
cp "$kernel/$modules"/modules.{order,builtin,builtin.modinfo} "$modules"
"$root/opt/kmod" depmod -b . "$release"
rm "$modules/kernel"

make -C usr/src/ehca/provider install DESTDIR="$PWD" LIBDIR="/$libraries/libibverbs" \
	RDMA_CORE="$headers/rdma-core" CPPFLAGS="-I$headers/usr/include" \
	LIBIBVERBS="$root/$libraries/libibverbs.so.1"
install -D -t usr/bin usr/src/ehca/bin/*
