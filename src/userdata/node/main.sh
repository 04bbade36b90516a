#!/bin/bash
# The order of the stages.
# shellcheck disable=SC2154,SC1091 # common.sh sets the lower-case globals; userdata writes the sourced files

bootstrap() {
  mkdir -p "$state"
  exec 9>"$state/lock"
  flock 9
  set -E
  trap '((BASH_SUBSHELL)) || fail "script: ${BASH_COMMAND%% *} in ${FUNCNAME[0]} ended with status $?"' ERR
  PATH=$bin:$PATH
  export HOME=/root
  # shellcheck disable=SC2034 # install.sh reads it
  arch=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
  source "$etc/node.env"
  if [[ -e $etc/proxy.env ]]; then
    set -a && source "$etc/proxy.env" && set +a
  fi

  # No stage passes the lock on to a daemon that it starts.
  {
    stage identity
    set -a && source "$etc/instance.env" && set +a
    stage system
    stage pre_join
    [[ $DIST_UPGRADE == false ]] || stage upgrade
    stage packages
    stage kernel
    stage runtime
    stage cni
    [[ ! ${ECR_PROVIDER_VERSION:-} ]] || stage ecr
    stage kubelet
    stage join
    stage post_join
    stage readiness
  } 9>&-
  say "done $NODE_NAME"
}

# Tests source this file for its functions.
if [[ ${BASH_SOURCE[0]} == "$0" ]]; then
  # The serial port is what EC2 records, and on some images /dev/console is the screen.
  if [[ -c /dev/ttyS0 ]] && grep -qsw ttyS0 /sys/class/tty/console/active; then
    # shellcheck disable=SC2034 # common.sh reads it
    console=/dev/ttyS0
  fi
  if [[ ${1:-} == health-check ]]; then health_check; else bootstrap; fi
fi
