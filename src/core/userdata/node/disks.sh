#!/bin/bash
# What the instance store and the extra volumes share. Both are set up at each boot, before containerd and the kubelet.

# Whether a device has no file system, partition table or RAID signature. Only status 2 of blkid means that.
is_blank() {
  local status=0
  blkid -p "$1" >/dev/null || status=$?
  ((status == 2))
}

# A packaged containerd may have files open where a disk is about to be mounted. It is also disabled, so that at the next
# boot only the `runtime` stage starts it.
stop_runtime() {
  systemctl disable --no-reload --now containerd.service
}

disks() {
  [[ ! ${MOUNTS:-} ]] || retry disks mount_volumes
  [[ ! ${INSTANCE_STORE:-} ]] || retry disks use_instance_store
}
