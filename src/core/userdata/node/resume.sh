#!/bin/bash
# Puts back the files that a spare had when it stopped.
# shellcheck disable=SC2154 # common.sh sets the lower-case globals

resume() {
  [[ -e $state/files.tar ]] || return 0
  tar -xPpf "$state/files.tar"
  systemctl daemon-reload
  rm "$state/files.tar"
}
