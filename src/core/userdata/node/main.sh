#!/bin/bash
# The order of the stages. Those in $state run once on an instance, and those in $run at each boot.
# shellcheck disable=SC2154,SC1091 # common.sh sets the lower-case globals; userdata writes the sourced files

bootstrap() {
  mkdir -p "$state" "$run"
  exec 9>"$run/lock"
  flock 9
  report_errors
  export HOME=/root
  if_present resume
  source "$etc/node.env"

  # No stage passes the lock on to a daemon that it starts.
  {
    stage "$run" identity
    set -a
    source "$etc/instance.env"
    set +a
    # The next stages may need a password. Otherwise this waits, since a command may be what opens the way to the API server.
    [[ $HAS_WITHHELD_FILES == false ]] || stage "$state" certificate
    [[ ! -e $etc/logins.env ]] || source "$etc/logins.env"
    set -a
    [[ ! -e $etc/proxy.env ]] || source "$etc/proxy.env"
    set +a
    stage "$state" system
    stage "$run" interfaces
    stage "$state" pre_join
    stage "$state" upgrade
    stage "$state" software
    stage "$run" disks
    stage "$run" kernel
    if_present stop_as_spare cloud-init status --wait
    [[ $HAS_WITHHELD_FILES == true ]] || stage "$state" certificate
    stage "$run" runtime
    stage "$run" kubelet
    stage "$state" join
    report_runc
    stage "$state" post_join
    stage "$state" readiness
    wait
  } 9>&-
  say "done $NODE_NAME"
}

# Tests source this file for its functions.
if [[ ${BASH_SOURCE[0]} == "$0" ]]; then
  use_serial_console
  if [[ ${1:-} == health-check ]]; then health_check; else bootstrap; fi
fi
