#!/bin/bash
# srp-target.sh FILE INITIATOR: offers a 32 MiB file as a SCSI disk, by the kernel's SRP target.
set -euo pipefail
modprobe -a ib_srpt target_core_file
[[ -d /sys/kernel/config/target ]] || mount -t configfs none /sys/kernel/config
cd /sys/kernel/config/target

store=$PWD/core/fileio_0/disk
mkdir -p "$store"
echo "fd_dev_name=$1,fd_dev_size=$((32 << 20))" >"$store/control"
echo 1 >"$store/enable"

gid=$(</sys/class/infiniband/ehca0/ports/1/gids/0)
port=srpt/0x${gid//:/}/tpgt_1
mkdir -p "$port/lun/lun_0" "$port/acls/$2/lun_0"
ln -s "$store" "$port/lun/lun_0/disk"
ln -s "$PWD/$port/lun/lun_0" "$port/acls/$2/lun_0/disk"
echo 1 >"$port/enable"

# What an initiator writes to add_target.
guid=$(</sys/class/infiniband/ehca0/node_guid) guid=${guid//:/}
echo "id_ext=$guid,ioc_guid=$guid,service_id=$guid,dgid=${gid//:/},pkey=ffff"
