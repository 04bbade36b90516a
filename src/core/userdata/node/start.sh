#!/bin/bash
# The stages that set up the system, and start containerd and the kubelet.
# shellcheck disable=SC2154 # common.sh sets the lower-case globals

system() {
  if_present trust_ssh_ca
  [[ ! -e $etc/extra-ca.pem ]] || trust "$etc/extra-ca.pem"
  # The service started before its drop-in was written, except under Ignition.
  [[ $SYSTEM == flatcar ]] || systemctl try-restart systemd-networkd.service || true
  prepare_system
}

kernel() {
  local module
  while read -r module; do
    modprobe "$module" || { if_present install_modules && modprobe "$module"; } || say "note: cannot load $module"
  done </etc/modules-load.d/kubelet.conf
  # The kubelet itself refuses to start if a setting that it needs was not taken.
  sysctl -q -p /etc/sysctl.d/99-kubelet.conf || say "note: some kernel settings were not taken"
}

# containerd 2 ignores or refuses a configuration that is older than one of its drop-ins, such as that of NVIDIA's GPU
# Operator. The converted file keeps the date of the original, by which an update tells that nobody has edited it.
convert_config() {
  local config=/etc/containerd/config.toml converted
  at_least "$(version_of containerd)" 2 && grep -qx 'version = 2' $config || return 0
  # A drop-in that is there already would have that effect on the conversion too, so the imports are left out of it.
  converted=$(containerd -c <(echo 'imports = []' && sed '/^imports = /d' $config) config migrate 2>/dev/null) || return 0
  (umask 077 && { sed -n '/^imports = /p' $config && sed '/^imports = /d' <<<"$converted"; } >$config.new)
  touch -r $config $config.new
  mv $config $config.v2
  mv $config.new $config
}

runtime() {
  convert_config
  systemctl restart containerd.service || fail containerd "$(logs containerd | quoted 6)"
}

# The kubelet's unit is not enabled. It must not start before `identity` has checked whose key the disk holds.
kubelet() {
  local resolvers=/etc/resolv.conf
  # Pods cannot reach systemd-resolved's stub on the node's loopback.
  ! grep -qs '^nameserver 127\.0\.0\.53' $resolvers || resolvers=/run/systemd/resolve/resolv.conf
  ln -sfn $resolvers /etc/kubernetes/resolv.conf
  # These come late, because a disk may have been mounted there. The kubelet renews its certificate only behind a link.
  if [[ ! -e $client_certificate ]]; then
    install -Dm600 "$etc/client.pem" "${client_certificate/current/first}"
    ln -sfn "${client_certificate/current/first}" "$client_certificate"
  fi
  [[ -e /var/lib/kubelet/kubeconfig ]] ||
    sed -E "s#^( *)token:.*#\1client-certificate: $client_certificate\n\1client-key: $client_certificate#" "$kubeconfig" |
    store /var/lib/kubelet/kubeconfig
  [[ ! -e $etc/registry.json ]] || install -Dm600 "$etc/registry.json" /var/lib/kubelet/config.json
  mkdir -p /etc/kubernetes/manifests /etc/cni/net.d
  systemctl start --no-block kubelet.service kubelet-healthcheck.service
  # A custom template may have started the setup without enabling it.
  [[ -L /etc/systemd/system/multi-user.target.wants/drover-bootstrap.service ]] ||
    systemctl enable -q --no-reload drover-bootstrap.service
}
