#!/bin/bash
# instanceStorePolicy: RAID0. The disks keep their data through a reboot, and are blank after the instance was stopped.
# `retry` turns `set -e` off, so each step is checked.

store=/var/lib/instance-store

# Prints the array of these disks, which udev may have assembled already.
raid_array() {
  local held_by
  udevadm settle
  held_by=$(ls "/sys/class/block/${1##*/}/holders")
  if [[ $held_by ]]; then
    echo "/dev/$held_by"
    return
  fi
  if is_blank "$1"; then
    mdadm --create /dev/md/drover --run --level=0 --raid-devices=$# "$@" >&2 || return
  else
    mdadm --assemble /dev/md/drover "$@" >&2 || return
  fi
  echo /dev/md/drover
}

# The folder on the instance store starts with what the image has, such as pulled images.
move_to_store() {
  local folder=$store/${1##*/}
  mountpoint -q "$1" && return
  mkdir -p "$1" || return
  [[ -d $folder ]] || { cp -aT "$1" "$folder.new" && mv "$folder.new" "$folder"; } || return
  mount --bind "$folder" "$1"
}

use_instance_store() {
  local devices device
  # A disk has several names there.
  mapfile -t devices < <(realpath -qe /dev/disk/by-id/*NVMe_Instance_Storage_* | grep -v 'p[0-9]*$' | sort -u)
  # A fallback type may have none, and then uses the root volume.
  ((${#devices[@]})) || return 0
  if ! mountpoint -q "$store"; then
    device=${devices[0]}
    ((${#devices[@]} == 1)) || device=$(raid_array "${devices[@]}") || return
    ! is_blank "$device" || mkfs.ext4 -q -m 0 -E nodiscard "$device" || return
    stop_runtime && mkdir -p "$store" && mount -o noatime "$device" "$store" || return
  fi
  move_to_store /var/lib/containerd && move_to_store /var/lib/kubelet && move_to_store /var/log/pods || return
  # The kubelet's key stays on the root volume. By the time of a stop, the token that could get another has expired.
  mkdir -p /var/lib/kubelet-pki && ln -sfnT /var/lib/kubelet-pki /var/lib/kubelet/pki
}
