#!/bin/bash
# Mounts the extra volumes that have a mountPath. `retry` turns `set -e` off, so each step is checked.
# shellcheck disable=SC2154 # common.sh sets the lower-case globals

# Prints the kernel's device for an EBS volume's deviceName.
find_volume() {
  local name=${1#/dev/} device attached_as
  for device in "/dev/$name" "/dev/xvd${name#sd}"; do
    [[ -b $device ]] && echo "$device" && return
  done
  # On Nitro instances the name is in bytes 3072 to 3103 of the NVMe controller's identify data.
  for device in /dev/nvme*n1; do
    attached_as=$(nvme id-ctrl --raw-binary "$device" | tail -c +3073 | head -c 32 | tr -d ' \0')
    [[ ${attached_as#/dev/} == "$name" ]] && echo "$device" && return
  done
  echo "no volume is attached as $1" >&2
  return 1
}

# format DEVICE FILE_SYSTEM PATH: the new file system gets what the image has at the path, such as pulled images.
format() {
  "mkfs.$2" -q "$1" && mkdir -p "$run/new" && mount "$1" "$run/new" || return
  cp -a "$3/." "$run/new" && umount "$run/new"
}

mount_volumes() {
  local name file_system path device
  while read -r -u 3 name file_system path; do
    ! mountpoint -q "$path" || continue
    device=$(find_volume "$name") && stop_runtime && mkdir -p "$path" || return
    ! is_blank "$device" || format "$device" "$file_system" "$path" || return
    mount "$device" "$path" || return
  done 3<<<"$MOUNTS"
}
