#!/bin/bash
# The end of the script that `drover render --prepare` prints. It installs a node's software and starts none of it.
# shellcheck disable=SC2154,SC2034 # common.sh sets and reads the lower-case globals

prepare() {
  ((EUID == 0)) || { echo "drover: run this script as root" >&2 && exit 1; }
  console=/dev/null
  mkdir -p "$run"
  report_errors
  # On a new instance, cloud-init may still be setting up the package repositories.
  ! command -v cloud-init >/dev/null || cloud-init status --wait >/dev/null || true
  if [[ ${EXTRA_CA:-} ]]; then
    printf %s "$EXTRA_CA" >"$run/extra-ca.pem"
    trust "$run/extra-ca.pem"
  fi
  prepare_system
  software
  wait
  # systemd then gives each instance of the image an id of its own.
  [[ ! -w /etc/machine-id ]] || : >/etc/machine-id
  say "done: the image is prepared for kubelet $KUBELET_VERSION"
}

[[ ${BASH_SOURCE[0]:-$0} != "$0" ]] || prepare
