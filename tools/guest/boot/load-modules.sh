#!/bin/bash
# Run in a guest: loads the named modules from /run/ehca/modules, and prints what the kernel logs.
set -euo pipefail

load() {
	local file=/run/ehca/modules/$1.ko dependency
	if [[ ! -e $file ]]; then
		modprobe "$1"
	elif [[ " $loaded " != *" $1 "* ]]; then
		loaded+=" $1"
		for dependency in $(modinfo -F depends "$file" | tr ,- ' _'); do
			load "$dependency"
		done
		insmod "$file"
	fi
}

print_new_messages() {
	dmesg | tail -n "+$((earlier + 1))" | sed -E '/taint/d; s/^\[[ .0-9]+\] //'
}

loaded=
earlier=$(dmesg | wc -l)
trap print_new_messages EXIT
for name; do
	load "$name"
done
