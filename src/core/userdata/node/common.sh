#!/bin/bash
# The first part of /opt/drover/bin/drover-node: reporting, stages and retries. `script.rs` says which parts follow.
# Settings come from /etc/drover/node.env, so no text of an admin's is ever part of the script.
# Whole-line comments and indentation are dropped from userdata. It must run on bash 4.2 and curl 7.58.
# shellcheck disable=SC2034 # the later parts read these variables
set -euo pipefail

etc=/etc/drover
bin=/opt/drover/bin
# What has been done on this instance, and what has been done since it last booted.
state=/var/lib/drover
run=/run/drover
console=/dev/console
pause=2
job=main

# The serial port is what EC2 records, and on some images /dev/console is the screen.
use_serial_console() {
  if [[ -c /dev/ttyS0 ]] && grep -qsw ttyS0 /sys/class/tty/console/active; then console=/dev/ttyS0; fi
}

# Everything that drover's boot diagnosis reads passes through here.
say() {
  printf '%s\n' "$@" | sed -E '/^$/d; s#(://)[^/ ]*@#\1***@#g; s/\b[a-z0-9]{6}\.[a-z0-9]{16}\b/***/g; s/^/drover: /' |
    cut -c1-600 | tee -a "$console" || true
}

# The report is kept, so that it can be repeated after those of other jobs.
say_failed() {
  say "failed $1" "${@:2}" | tee "$run/failure.$job"
}

fail() {
  say_failed "$@"
  exit 1
}

# Reports any command of this process that fails, unless the script checks its status.
report_errors() {
  set -E
  own_process=$BASHPID
  trap '((BASHPID != own_process)) || fail "script: ${BASH_COMMAND%% *} in ${FUNCNAME[0]} ended with status $?"' ERR
}

quoted() {
  tail -n "$1" | sed 's/^/| /'
}

# mark FILE [TEXT]: records that some work is done. The work goes to disk first, so that a crash cannot leave unfinished
# work marked as done. That can take seconds, so the boot does not wait for it.
mark() {
  {
    sync -f "${1%/*}" 2>/dev/null || sync
    echo "${2:-}" >"$1"
  } &
}

# Runs a function of a part that a node gets only if its settings need it.
if_present() {
  ! declare -F "$1" >/dev/null || "$@"
}

# stage FOLDER FUNCTION: runs the function, if this node's script has it, unless the folder shows that it has succeeded.
stage() {
  declare -F "$2" >/dev/null && [[ ! -e $1/$2 ]] || return 0
  # This text needs none of the programs that `say` starts.
  echo "drover: stage $2"
  echo "drover: stage $2" >>"$console" || true
  "$2"
  if [[ $1 == "$run" ]]; then : >"$1/$2"; else mark "$1/$2"; fi
}

# retry WHAT COMMAND...: if every attempt fails, systemd starts the script again.
retry() {
  local what=$1 try output
  shift
  for try in 1 2 3 4 5; do
    if output=$("$@" 2>&1); then
      say "ok $what"
      return
    fi
    say_failed "$what (try $try)" "$(quoted 4 <<<"$output")"
    sleep $((try * pause))
  done
  exit 1
}

get() {
  curl -gfsSL --connect-timeout 10 --speed-limit 1024 --speed-time 30 "$@"
}

# Keeps systemd units from ever running, whether or not they are installed yet. Here and elsewhere, a reload of systemd
# is avoided because it is slow.
mask() {
  [[ ! -L /etc/systemd/system/$1 ]] || return 0
  systemctl mask --no-reload "$@" &>/dev/null || true
  systemctl stop "$@" &>/dev/null || true
}

behind_proxy() {
  mkdir -p "/etc/systemd/system/$1.d"
  printf '[Service]\nEnvironmentFile=-%s\n' "$etc/proxy.env" >"/etc/systemd/system/$1.d/drover.conf"
  systemctl daemon-reload
}
