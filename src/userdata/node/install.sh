#!/bin/bash
# The stages that all systems share, up to a running kubelet.
# shellcheck disable=SC2154 # common.sh sets the lower-case globals

read_metadata() {
  local endpoint=${AWS_EC2_METADATA_SERVICE_ENDPOINT:-http://169.254.169.254} token
  local ask=(get --noproxy '*' --max-time 10) path paths=(instance-id placement/availability-zone)
  endpoint=${endpoint%/}/latest
  [[ $NODE_ADDRESSES != *4* && $HOSTNAME_TYPE != ip-name ]] || paths+=(local-ipv4)
  [[ $NODE_ADDRESSES != *6* ]] || paths+=(ipv6)
  token=$("${ask[@]}" -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 300' "$endpoint/api/token") || return
  for path in "${paths[@]}"; do
    if ! "${ask[@]}" -H "X-aws-ec2-metadata-token: $token" "$endpoint/meta-data/$path" >"$state/${path##*/}"; then
      echo "no answer for $path"
      return 1
    fi
  done
}

metadata() {
  head -n1 "$state/$1"
}

# The host name follows DHCP, so the name that EC2 knows is worked out from the metadata.
identity() {
  retry metadata read_metadata
  local name family addresses=
  name=$(metadata instance-id)
  [[ $HOSTNAME_TYPE != ip-name ]] || name=ip-$(metadata local-ipv4 | tr . -)
  for family in $NODE_ADDRESSES; do
    addresses+=,$(if [[ $family == 4 ]]; then metadata local-ipv4; else metadata ipv6; fi)
  done
  printf '%s\n' "NODE_NAME=$name.$NODE_DOMAIN" "NODE_IP=${addresses#,}" \
    "PROVIDER_ID=aws:///$(metadata availability-zone)/$(metadata instance-id)" >"$etc/instance.env"
}

trust_ssh_ca() {
  local line="TrustedUserCAKeys $etc/ssh-ca.pub" config=/etc/ssh/sshd_config
  # sshd takes the first value, and older ones have no drop-in directory.
  if grep -qi '^Include /etc/ssh/sshd_config.d/' $config; then
    mkdir -p $config.d
    echo "$line" >$config.d/10-drover.conf
  else
    grep -qxF "$line" $config || sed -i "1i $line" $config
  fi
  systemctl try-restart sshd.service || systemctl try-restart ssh.service || true
}

system() {
  [[ ! -e $etc/ssh-ca.pub || ! -e /etc/ssh/sshd_config ]] || trust_ssh_ca
  [[ ! -e $etc/extra-ca.pem ]] || trust "$etc/extra-ca.pem"
  # The service started before its drop-in was written, except under Ignition.
  [[ $SYSTEM == flatcar ]] || systemctl try-restart systemd-networkd.service || true
  prepare_system
}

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
}

upgrade() {
  upgrade_system
  [[ $(find /boot -maxdepth 1 -name 'vmlinuz-*' -cnewer "$etc/node.env") ]] || return 0
  # The unit is enabled, so the next boot carries on from here.
  touch "$state/upgrade"
  say "stage reboot"
  systemctl reboot
  exit
}

packages() {
  install_packages
}

kernel() {
  local module
  while read -r module; do
    modprobe "$module" || say "note: cannot load $module"
  done </etc/modules-load.d/kubelet.conf
  # The kubelet itself refuses to start if a setting that it needs was not taken.
  sysctl -q -p /etc/sysctl.d/99-kubelet.conf || say "note: some kernel settings were not taken"
}

at_least() {
  printf '%s\n' "$2" "$1" | sort -CV
}

containerd_suits() {
  local version
  version=$(containerd --version 2>/dev/null | grep -oE '[0-9]+\.[0-9]+\.[0-9]+' | sed -n 1p) || return
  at_least "$version" "$CONTAINERD_LEAST" && ! at_least "$version" "$CONTAINERD_BELOW"
}

runtime() {
  # An archive that is still there was not unpacked to its end.
  if [[ -e $state/containerd.tgz ]] || ! containerd_suits; then
    local runc=github.com/opencontainers/runc/releases/download/v$RUNC_VERSION
    local release=github.com/containerd/containerd/releases/download/v$CONTAINERD_VERSION
    release+=/containerd-static-$CONTAINERD_VERSION-linux-$arch.tar.gz
    download "$runc/runc.$arch" "$runc/runc.sha256sum" "$bin/runc"
    download "$release" "$release.sha256sum" "$state/containerd.tgz"
    unpack "$state/containerd.tgz" "${bin%/bin}"
  fi
  systemctl daemon-reload
  systemctl enable containerd.service
  systemctl restart containerd.service || fail containerd "$(logs containerd | quoted 6)"
}

# Cilium fails unless root owns the plugins.
unpack() {
  mkdir -p "$2"
  tar -xzf "$1" -C "$2" --no-same-owner
  rm "$1"
}

cni() {
  local url=github.com/containernetworking/plugins/releases/download/v$CNI_VERSION
  url+=/cni-plugins-linux-$arch-v$CNI_VERSION.tgz
  download "$url" "$url.sha256" "$state/cni.tgz"
  unpack "$state/cni.tgz" /opt/cni/bin
}

ecr() {
  local url=artifacts.k8s.io/binaries/cloud-provider-aws/v$ECR_PROVIDER_VERSION/linux/$arch
  url+=/ecr-credential-provider-linux-$arch
  download "$url" "$url.sha256" "$bin/ecr-credential-provider"
}

kubelet() {
  local url=dl.k8s.io/release/v$KUBELET_VERSION/bin/linux/$arch/kubelet resolvers=/etc/resolv.conf
  download "$url" "$url.$KUBELET_CHECKSUM" "$bin/kubelet"
  # Pods cannot reach systemd-resolved's stub on the node's loopback.
  ! grep -qs '^nameserver 127\.0\.0\.53' $resolvers || resolvers=/run/systemd/resolve/resolv.conf
  ln -sfn $resolvers /etc/kubernetes/resolv.conf
  # This comes after the pre-join commands, because one of them may have mounted a volume there.
  [[ ! -e $etc/registry.json ]] || install -Dm600 "$etc/registry.json" /var/lib/kubelet/config.json
  mkdir -p /etc/kubernetes/manifests /etc/cni/net.d
  systemctl enable kubelet.service kubelet-healthcheck.service
  systemctl start --no-block kubelet.service kubelet-healthcheck.service
}
