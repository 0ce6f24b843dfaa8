#!/bin/bash
# Run on the host, in the tree that holds the kernel's packages: indexes the modules, and makes
# the headers usable where they are.
set -euo pipefail
root=$1 compiler=$2 release=$3
modules=lib/modules/$release

# Debian 13 keeps modules under /usr, and the guest's root does not.
if [[ ! -d $modules/kernel ]]; then
	mkdir -p lib/modules
	mv "usr/$modules" lib/modules
fi
mv "$(find boot "$modules" -maxdepth 1 -name 'vmlinuz*' -type f 2>/dev/null)" vmlinuz
rm -rf boot etc usr/share usr/lib/modules "$modules"/{build,source}
# Otherwise every depmod would decompress them all, and a guest each one that it loads.
find "$modules" -name '*.ko.xz' -print0 | xargs -0 -r -n 200 -P "$(nproc)" "$root/bin/busybox" unxz
"$root/opt/kmod" depmod -b . "$release"

# Debian's makefile names the headers by their installed path.
# shellcheck disable=SC2016 # make expands this, not the shell
sed -i -E 's|([ =])/usr/src/|\1$(dir $(realpath $(lastword $(MAKEFILE_LIST))))../|; s|OUTPUT=|OUTPUT:=|' \
	"usr/src/linux-headers-$release/Makefile"

# The kernel's build tools run on the compiler's libraries.
ln -s "$compiler" compiler
find usr/lib/linux-kbuild-* -type f -executable | while read -r tool; do
	if [[ $(head -c 4 "$tool") == $'\177ELF' ]]; then
		mv "$tool" "$tool.elf"
		# shellcheck disable=SC2016 # the new script expands these
		printf '#!/bin/sh\nexec %s/run "$0" "$0.elf" "$@"\n' "$compiler" >"$tool"
		chmod +x "$tool"
	fi
done
