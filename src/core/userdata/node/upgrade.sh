#!/bin/bash
# distUpgradeOnBoot.
# shellcheck disable=SC2154 # common.sh sets the lower-case globals

upgrade() {
  upgrade_system
  [[ $(find /boot -maxdepth 1 -name 'vmlinuz-*' -cnewer "$etc/node.env") ]] || return 0
  # The unit is enabled, so the next boot carries on from here.
  touch "$state/upgrade"
  say "stage reboot"
  systemctl reboot
  exit
}
