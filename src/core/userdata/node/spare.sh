#!/bin/bash
# Ends the setup of a spare: pulls its images, and powers it off before any kubelet has run.
# shellcheck disable=SC2154 # common.sh sets the lower-case globals

# A stop erases the instance store, so the images stay on the root volume until the start.
use_instance_store() {
  :
}

# The kubelet's credential provider logs in to ECR with the instance's role.
pull() {
  local PATH=$bin:/etc/eks/image-credential-provider:$PATH login=''
  if [[ ${1%%/*} == *.dkr.ecr*.amazonaws.com* ]]; then
    login=$(printf '{"apiVersion":"credentialprovider.kubelet.k8s.io/v1","kind":"CredentialProviderRequest","image":"%s"}' "$1" |
      ecr-credential-provider | sed -nE 's/.*"password":"([^"]*)".*/AWS:\1/p') || return
  fi
  ctr -n k8s.io images pull --hosts-dir /etc/containerd/certs.d ${login:+--user "$login"} "$1" >/dev/null
}

# stop_as_spare [COMMAND...]: the command runs when nothing else is left to do.
stop_as_spare() {
  local image
  if_present convert_config
  systemctl restart containerd.service
  while read -r image; do
    retry "pull $image" pull "$image" </dev/null
  done <"$etc/images"
  wait
  "$@" &>/dev/null || true
  # The next boot then takes its userdata as a new instance would, and runs nothing of this one's. It writes the same
  # files again, so those that preJoinCommands may have edited are kept for `resume`.
  tar -cPf "$state/files.tar" --ignore-failed-read -T "$etc/files"
  systemctl disable -q --no-reload drover-bootstrap.service 2>/dev/null || true
  cloud-init clean
  rm -f /etc/ssh/ssh_host_*
  say "done: the spare is ready"
  systemctl poweroff
  # On EKS, nodeadm would start the kubelet if this returned.
  sleep infinity
}
