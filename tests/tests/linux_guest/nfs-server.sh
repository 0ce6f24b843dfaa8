#!/bin/bash
# nfs-server.sh FOLDER: exports a new folder in memory over RDMA only.
set -euo pipefail
modprobe -a nfsd rpcrdma
mkdir -p "$1" /var/lib/nfs/v4recovery
touch /var/lib/nfs/{etab,rmtab}
mount -t tmpfs export "$1"
mount -t nfsd nfsd /proc/fs/nfsd
exportfs -i -o rw,insecure,no_root_squash,no_subtree_check,fsid=0 "*:$1"
rpc.mountd --no-nfs-version 3 --no-udp --no-tcp
echo '-3 +4' >/proc/fs/nfsd/versions
# The shortest wait for clients to reclaim their state.
echo 10 >/proc/fs/nfsd/nfsv4gracetime
echo 'rdma 20049' >/proc/fs/nfsd/portlist
echo 2 >/proc/fs/nfsd/threads
