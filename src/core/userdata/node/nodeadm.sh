#!/bin/bash
# The order of the stages on EKS's image, where nodeadm starts containerd and the kubelet once cloud-init has ended.
# shellcheck disable=SC2154,SC1091 # common.sh sets the lower-case globals; userdata writes the sourced files

system() {
  if_present trust_ssh_ca
  [[ -e $etc/extra-ca.pem ]] || return 0
  cp "$etc/extra-ca.pem" /etc/pki/ca-trust/source/anchors/drover.crt
  update-ca-trust
}

# The kubelet has no certificate with which this script could ask for its Node, so its log must tell.
registered() {
  journalctl -q -b -o cat -u kubelet | grep -acE 'Successfully registered node|Node was previously registered' >/dev/null && return
  if healthy; then echo registration; else echo kubelet; fi
  return 1
}

load_settings() {
  mkdir -p "$state" "$run"
  report_errors
  export HOME=/root
  resume
  source "$etc/node.env"
  set -a
  [[ ! -e $etc/proxy.env ]] || source "$etc/proxy.env"
  set +a
}

before_kubelet() {
  load_settings
  stage "$state" system
  stage "$state" pre_join
  stage "$run" disks
  if_present stop_as_spare
  wait
}

after_kubelet() {
  load_settings
  stage "$state" join
  stage "$state" post_join
  wait
  say "done $HOSTNAME"
}

# Tests source this file for its functions.
if [[ ${BASH_SOURCE[0]} == "$0" ]]; then
  use_serial_console
  case ${1:-} in
  before) before_kubelet ;;
  after) after_kubelet ;;
  *)
    # While this fails, cloud-init does not end, so no pod reaches a node that is only half set up.
    until "$0" before; do sleep $((5 * pause)); done
    systemd-run --quiet --no-block --unit=drover-bootstrap -p Restart=on-failure -p RestartSec=10 "$0" after
    ;;
  esac
fi
