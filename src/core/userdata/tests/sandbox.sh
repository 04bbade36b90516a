#!/bin/bash
# sandbox DIRECTORY SCRIPT FUNCTION: runs a node's script from a directory, inside namespaces that the test has made.
# Files and downloads are real. The package manager, systemd and the servers are the functions below.
# shellcheck disable=SC2317,SC2034,SC1090,SC1091 # the sourced script calls these functions and reads these variables
set -euo pipefail
[[ $$ == 1 ]] || exit 99

cp -a /etc/alternatives "$1/etc/" 2>/dev/null || true
for directory in etc opt var run boot usr/local sys/class; do
  mkdir -p "$1/$directory"
  [[ ! -d /$directory ]] || mount --bind "$1/$directory" "/$directory"
done
mkdir -p /etc/apt/apt.conf.d

uname() { echo aarch64; }

source "$2"
console=/var/console
pause=0

for tool in apt-get dpkg yum subscription-manager update-ca-certificates update-ca-trust selinuxenabled \
  modprobe sysctl systemctl networkctl; do
  eval "$tool() { echo $tool \"\$@\" >>/var/calls; [[ $tool != selinuxenabled ]]; }"
done

# The packages are all installed, or none is.
dpkg-query() { cat /var/package-status; }
rpm() { [[ -e /var/package-status ]]; }

cloud-init() { :; }

containerd() { cat /var/containerd-version; }

sync() { :; }

# The test has made the node's key, so that it could encrypt the withheld files beforehand.
openssl() { if [[ $1 == ecparam ]]; then cat /var/key; else OPENSSL_CONF=/dev/null command openssl "$@"; fi; }

journalctl() { cat /var/journal; }

# A wait ends the run once it has been reported.
sleep() { ! grep -q waiting $console || exit 3; }

curl() {
  case "$*" in
  *file://*) command curl "$@" ;;
  *-X\ PUT*http://imds.invalid/latest/api/token) echo session ;;
  *token:\ session\ -o\ *\ http://imds.invalid/latest/meta-data/*)
    while (($#)); do
      [[ $1 != -o ]] || cat "/var/metadata/${3##*/}" >"$2"
      shift
    done
    ;;
  *127.0.0.1:10248/healthz) [[ ! -e /var/kubelet-down ]] ;;
  *https://api.example:6443/healthz) ! cat /var/api-error 2>/dev/null ;;
  *https://api.example:6443/apis/certificates.k8s.io/v1/certificatesigningrequests*)
    ! cat /var/api-error 2>/dev/null || return
    while (($#)); do
      [[ $1 != -d ]] || echo "$2" >>/var/requests
      shift
    done
    cat /var/answer
    ;;
  *https://api.example:6443/api/v1/nodes/*) grep . /var/node ;;
  *) return 7 ;;
  esac
}

AWS_EC2_METADATA_SERVICE_ENDPOINT=http://imds.invalid/
[[ ! -e /var/more-stand-ins ]] || source /var/more-stand-ins
"$3"
