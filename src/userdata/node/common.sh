#!/bin/bash
# The first part of /opt/drover/bin/drover-node: reporting, retries and downloads.
# Settings come from /etc/drover/node.env, so no text of an admin's is ever part of the script.
# Whole-line comments are dropped from userdata. It must run on bash 4.2 and curl 7.58.
set -euo pipefail

etc=/etc/drover
# shellcheck disable=SC2034 # the later parts read it
bin=/opt/drover/bin
state=/var/lib/drover
console=/dev/console
pause=2

scrub() {
  sed -E 's#(://)[^/ ]*@#\1***@#g; s/\b[a-z0-9]{6}\.[a-z0-9]{16}\b/***/g' | cut -c1-600
}

# Everything that drover's boot diagnosis reads passes through here.
say() {
  printf '%s\n' "$@" | sed '/^$/d; s/^/drover: /' | scrub | tee -a "$console" || true
}

fail() {
  say "failed $1" "${@:2}"
  exit 1
}

quoted() {
  tail -n "$1" | sed 's/^/| /'
}

# Runs a function unless it has succeeded on this instance before.
stage() {
  [[ ! -e $state/$1 ]] || return 0
  say "stage $1"
  "$@"
  # The stage's writes go to disk first, so that a crash cannot leave an unfinished stage marked as done.
  sync -f "$state" 2>/dev/null || sync
  touch "$state/$1"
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
    say "failed $what (try $try)" "$(quoted 4 <<<"$output")"
    sleep $((try * pause))
  done
  exit 1
}

get() {
  curl -gfsSL --connect-timeout 10 --speed-limit 1024 --speed-time 30 "$@"
}

get_verified() {
  local url=$1 sums=$2 file=$3 algorithm=sha256 want got
  [[ $sums != *.sha1 ]] || algorithm=sha1
  get -o "$state/sums" "$sums" || { echo "no checksum file at $sums" && return 1; }
  get -o "$file.new" "$url" || return
  # Projects publish a bare digest, one line with a name, or a signed list.
  want=$(tr -d '\r' <"$state/sums" | awk -v name="${url##*/}" '
    NF { lines++; only = $1; sub(/.*[*\/]/, "", $2); if ($2 == name) named = $1 }
    END { print (lines == 1 ? only : named) }')
  got=$("${algorithm}sum" <"$file.new")
  if [[ ${got%% *} != "$want" ]]; then
    rm -f "$file.new"
    echo "checksum mismatch: got ${got%% *}, published ${want:0:64}"
    return 1
  fi
  chmod 755 "$file.new" && mv "$file.new" "$file"
}

# download HOST/PATH CHECKSUM_HOST/PATH FILE
download() {
  local base=${DOWNLOAD_MIRROR:-https:/}
  retry "download $base/$1" get_verified "$base/$1" "$base/$2" "$3"
}

# Keeps a systemd unit from ever running, if the image has that unit.
switch_off() {
  local unit
  for unit; do
    systemctl disable --now "$unit" &>/dev/null || true
  done
}

behind_proxy() {
  mkdir -p "/etc/systemd/system/$1.d"
  printf '[Service]\nEnvironmentFile=-%s\n' "$etc/proxy.env" >"/etc/systemd/system/$1.d/drover.conf"
  systemctl daemon-reload
}
