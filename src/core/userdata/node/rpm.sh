#!/bin/bash
# Amazon Linux, Rocky Linux and RHEL. On all but Amazon Linux 2, yum is a name for dnf.

trust() {
  install -Dm644 "$1" /etc/pki/ca-trust/source/anchors/drover.pem
  update-ca-trust extract
  [[ ! -d /etc/rhsm/ca ]] || install -m644 "$1" /etc/rhsm/ca/drover.pem
}

prepare_system() {
  local unit
  # Most CNI and CSI plugins need this, and the binaries in /opt have no policy.
  if selinuxenabled 2>/dev/null; then
    setenforce 0
    sed -i 's/^SELINUX=enforcing/SELINUX=permissive/' /etc/selinux/config
  fi
  # firewalld and nm-cloud-setup rewrite the routes and rules that a CNI plugin owns.
  local unwanted=(firewalld.service nm-cloud-setup.{timer,service})
  [[ $UNATTENDED_UPGRADES == true ]] || unwanted+=(dnf-automatic{,-install}.timer yum-cron.service)
  for unit in "${unwanted[@]}"; do
    systemctl disable --no-reload --now "$unit" &>/dev/null || true
  done
  # nfs-utils brings rpcbind, which listens on every address. NFS version 4 does not need it.
  mask rpcbind.socket rpcbind.service
  if [[ -d /etc/NetworkManager/conf.d ]]; then
    printf '[keyfile]\nunmanaged-devices+=%s\n' \
      "$(printf 'interface-name:%s;' 'cali*' 'tunl*' 'vxlan*' 'flannel*' 'cni*' 'cilium*' 'lxc*' 'eni*')" \
      >/etc/NetworkManager/conf.d/drover.conf
    systemctl reload NetworkManager || true
  fi
  # Amazon Linux 2023 is locked to its image's release, and sees no update until that lock is lifted.
  if [[ $SYSTEM == amzn2023 && ($UNATTENDED_UPGRADES == true || $DIST_UPGRADE == true) ]]; then
    mkdir -p /etc/dnf/vars
    echo latest >/etc/dnf/vars/releasever
  fi
  if_present register_subscription
}

# From release 10, the modules for a pod network are in this package. Without a version, dnf would take a newer kernel's.
install_modules() {
  [[ $SYSTEM == amzn* ]] || retry packages yum -y install "kernel-modules-extra-$(uname -r)"
}

upgrade_system() {
  retry packages yum -y upgrade
}

# Installs what every node needs, and the packages in its arguments.
install_packages() {
  local packages=(nfs-utils tar "$@") config=/etc/containerd/config.toml iptables=iptables-nft updater=dnf-automatic
  [[ $SYSTEM != amzn2 ]] || iptables=iptables updater=yum-cron
  packages+=("$iptables")
  [[ $UNATTENDED_UPGRADES == false ]] || packages+=("$updater")
  rpm -q --quiet "${packages[@]}" || retry packages yum -y install "${packages[@]}"
  # rpm may have moved the configuration aside for the package's own.
  [[ ! -e $config.rpmorig ]] || mv "$config.rpmorig" "$config"

  [[ $UNATTENDED_UPGRADES == true ]] || return 0
  if [[ $SYSTEM == amzn2 ]]; then
    sed -i 's/^apply_updates.*/apply_updates = yes/' /etc/yum/yum-cron.conf
    systemctl enable --now yum-cron.service
  else
    behind_proxy dnf-automatic-install.service
    systemctl enable --now dnf-automatic-install.timer
  fi
}
