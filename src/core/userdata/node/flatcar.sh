#!/bin/bash
# Flatcar. The image has containerd, iptables, the NFS client and the tools for disks, and Ignition masks its updaters.

trust() {
  install -Dm644 "$1" /etc/ssl/certs/drover.pem
  update-ca-certificates
}

prepare_system() {
  [[ $UNATTENDED_UPGRADES == true ]] || return 0
  behind_proxy update-engine.service
  systemctl try-restart update-engine.service || true
}

install_packages() { :; }
