#!/bin/bash
# Runs preJoinCommands and postJoinCommands.
# shellcheck disable=SC2154 # common.sh sets the lower-case globals

# A command that has succeeded is not run again. Its output may hold secrets, so it stays in the journal.
run_commands() {
  local number=0
  while [[ -e $etc/$1/$number ]]; do
    if [[ ! -e $state/$1.$number ]]; then
      bash -eo pipefail "$etc/$1/$number" </dev/null || fail "command $1[$number]: exit status $?"
      touch "$state/$1.$number"
      say "ok command $1[$number]"
    fi
    number=$((number + 1))
  done
}

pre_join() {
  run_commands preJoinCommands
  # A command may have written a drop-in for containerd or the kubelet.
  [[ ! -e $etc/preJoinCommands/0 ]] || systemctl daemon-reload
}

post_join() {
  run_commands postJoinCommands
}
