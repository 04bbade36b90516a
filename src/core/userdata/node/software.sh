#!/bin/bash
# Installs the packages and the downloads side by side, and skips those that the image has in the right version.
# shellcheck disable=SC2154,SC2034 # common.sh sets and reads the lower-case globals

# Holds a file for each download, with its version.
installed=/opt/drover/installed
plugins=/opt/cni/bin
arch=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
PATH=$bin:$PATH
declare -A processes=()

get_verified() {
  local url=$1 sums=$2 file=$3 algorithm=sha256 want got
  [[ $sums != *.sha1 ]] || algorithm=sha1
  want=$(get "$sums") || { echo "no checksum file at $sums" && return 1; }
  got=$(get "$url" | tee "$file" | "${algorithm}sum") || return
  # Projects publish a bare digest, one line with a name, or a signed list.
  want=$(tr -d '\r' <<<"$want" | awk -v name="${url##*/}" '
    NF { lines++; only = $1; sub(/.*[*\/]/, "", $2); if ($2 == name) named = $1 }
    END { print (lines == 1 ? only : named) }')
  [[ ${got%% *} == "$want" ]] || { echo "checksum mismatch: got ${got%% *}, published ${want:0:64}" && return 1; }
}

# Cilium fails unless root owns the plugins.
unpack() {
  mkdir -p "$2"
  tar -xzf "$1" -C "$2" --no-same-owner
  rm "$1"
}

# download NAME FILE CHECKSUM_FILE: each file is given as HOST/PATH.
download() {
  local base=${DOWNLOAD_MIRROR:-https:/} file=$bin/$1.new
  retry "download $base/$2" get_verified "$base/$2" "$base/$3" "$file"
  # Until the new version is marked, the files may be of either version.
  : >"$installed/$1"
  case $1 in
  cni) unpack "$file" "$plugins" ;;
  containerd) unpack "$file" "${bin%/*}" ;;
  *) chmod 755 "$file" && mv "$file" "$bin/$1" ;;
  esac
}

# start_job NAME COMMAND...
start_job() {
  {
    job=${1%=*}
    report_errors
    "${@:2}"
  } &
  processes[$1]=$!
}

has() {
  [[ -e $installed/$1 && $(<"$installed/$1") == "$2" ]]
}

# fetch NAME: starts a download, unless the node does not need it or has that version.
fetch() {
  local version url sums
  read -r _ version url sums <<<"$(grep "^$1 " <<<"${DOWNLOADS//ARCH/$arch}")"
  [[ ! $version ]] || has "$1" "$version" || start_job "$1=$version" download "$1" "$url" "$sums"
}

finish_jobs() {
  local name failed=
  for name in "${!processes[@]}"; do
    if ! wait "${processes[$name]}"; then
      failed=${name%=*}
    elif [[ $name == *=* ]]; then
      mark "$installed/${name%=*}" "${name#*=}"
    fi
  done
  processes=()
  [[ $failed ]] || return 0
  # Only the last report counts in drover's diagnosis, and another job may have succeeded since.
  tee -a "$console" <"$run/failure.$failed"
  exit 1
}

at_least() {
  printf '%s\n' "$2" "$1" | sort -CV
}

# version_of PROGRAM
version_of() {
  "$1" --version 2>/dev/null | grep -oE '[0-9]+\.[0-9]+\.[0-9]+' | sed -n 1p
}

containerd_suits() {
  local version
  version=$(version_of containerd) || return
  at_least "$version" "$CONTAINERD_LEAST" && ! at_least "$version" "$CONTAINERD_BELOW"
}

fetch_runtime() {
  fetch containerd
  fetch runc
}

software() {
  local source=$CONTAINERD_SOURCE extra=$EXTRA_PACKAGES
  mkdir -p "$installed" "$bin"
  fetch kubelet
  fetch cni
  fetch ecr-credential-provider
  # An earlier download hides the system's own containerd, so it is kept up to date.
  if [[ -e $installed/containerd ]] || { [[ $source == image ]] && ! containerd_suits; }; then
    source=download
  fi
  if [[ $source == download ]]; then
    fetch_runtime
  elif [[ $RUNC_SOURCE == download ]]; then
    fetch runc
  fi
  [[ $source != package ]] || extra+=" containerd"
  # shellcheck disable=SC2086 # it is a list of words
  start_job packages install_packages $extra
  finish_jobs
  [[ $source == package ]] && ! containerd_suits || return 0
  fetch_runtime
  finish_jobs
}
