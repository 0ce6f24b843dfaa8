#!/bin/bash
# Run on the host, in a kernel's tree whose modules are indexed: packs what mounts the guest's root.
set -euo pipefail
root=$1 release=$2

cd initramfs.d
chmod +x init
cp "$root/bin/busybox" .
touch load-order
"$root/opt/kmod" modprobe -d .. -C /dev/null -S "$release" --show-depends -a \
	virtio_pci virtio_console 9pnet_virtio 9p overlay |
	while read -r action file _; do
		if [[ $action == insmod && ! -e ${file##*/} ]]; then
			cp "$file" .
			echo "${file##*/}" >>load-order
		fi
	done
find . | ./busybox cpio -o -H newc >../initramfs
