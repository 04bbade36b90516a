#!/bin/bash
# Installs the packages and the downloads side by side, and skips those that the image has in the right version.
# shellcheck disable=SC2154,SC2034 # common.sh sets and reads the lower-case globals

# Holds a file for each download, with its version.
installed=/opt/drover/installed
arch=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
PATH=$bin:$PATH
declare -A processes=()

# locate NAME VERSION: sets `url` and `sums` to a download and its checksum file, each as HOST/PATH.
locate() {
  local release=releases/download/v$2
  case $1 in
  kubelet) url=dl.k8s.io/release/v$2/bin/linux/$arch/kubelet sums=$url.$KUBELET_CHECKSUM ;;
  cni) url=github.com/containernetworking/plugins/$release/cni-plugins-linux-$arch-v$2.tgz sums=$url.sha256 ;;
  containerd) url=github.com/containerd/containerd/$release/containerd-static-$2-linux-$arch.tar.gz sums=$url.sha256sum ;;
  runc) url=github.com/opencontainers/runc/$release/runc.$arch sums=${url%.*}.sha256sum ;;
  *) url=artifacts.k8s.io/binaries/cloud-provider-aws/v$2/linux/$arch/$1-linux-$arch sums=$url.sha256 ;;
  esac
}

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

# download NAME VERSION
download() {
  local base=${DOWNLOAD_MIRROR:-https:/} file=$bin/$1.new url sums
  locate "$@"
  retry "download $base/$url" get_verified "$base/$url" "$base/$sums" "$file"
  # Until the new version is marked, the files may be of either version.
  : >"$installed/$1"
  case $1 in
  cni) unpack "$file" /opt/cni/bin ;;
  containerd) unpack "$file" /opt/drover ;;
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

# fetch NAME VERSION: starts a download, unless the version is empty or installed.
fetch() {
  [[ ! $2 ]] || has "$@" || start_job "$1=$2" download "$@"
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

containerd_suits() {
  local version
  version=$(containerd --version 2>/dev/null | grep -oE '[0-9]+\.[0-9]+\.[0-9]+' | sed -n 1p) || return
  at_least "$version" "$CONTAINERD_LEAST" && ! at_least "$version" "$CONTAINERD_BELOW"
}

fetch_runtime() {
  if_present fall_back_to_mirrored_runtime
  fetch containerd "$CONTAINERD_VERSION"
  fetch runc "$RUNC_VERSION"
}

software() {
  local source=$CONTAINERD_SOURCE extra=$EXTRA_PACKAGES
  mkdir -p "$installed" "$bin"
  fetch kubelet "$KUBELET_VERSION"
  fetch cni "$CNI_VERSION"
  fetch ecr-credential-provider "${ECR_PROVIDER_VERSION:-}"
  # An earlier download hides the system's own containerd, so it is kept up to date.
  if [[ -e $installed/containerd ]] || { [[ $source == image ]] && ! containerd_suits; }; then
    source=download
  fi
  if [[ $source == download ]]; then
    fetch_runtime
  elif [[ $RUNC_SOURCE == download ]]; then
    fetch runc "$RUNC_VERSION"
  fi
  # Debian's package also stands in for a download that the mirror lacks.
  if [[ $source == package || ($SYSTEM == debian && ! ($CONTAINERD_VERSION && $RUNC_VERSION)) ]]; then
    extra+=" containerd"
  fi
  # shellcheck disable=SC2086 # it is a list of words
  start_job packages install_packages $extra
  finish_jobs
  [[ $source == package ]] && ! containerd_suits || return 0
  fetch_runtime
  finish_jobs
}
