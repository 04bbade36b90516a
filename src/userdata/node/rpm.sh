#!/bin/bash
# Amazon Linux, Rocky Linux and RHEL. On all but Amazon Linux 2, yum is a name for dnf.

trust() {
  install -Dm644 "$1" /etc/pki/ca-trust/source/anchors/drover.pem
  update-ca-trust extract
  [[ ! -d /etc/rhsm/ca ]] || install -m644 "$1" /etc/rhsm/ca/drover.pem
}

subscribe() {
  local options=(--force)
  if [[ ${RHSM_ACTIVATION_KEY:-} ]]; then
    options+=("--activationkey=$RHSM_ACTIVATION_KEY")
  else
    options+=("--username=$RHSM_USER" "--password=$RHSM_PASSWORD")
    [[ $RHSM_AUTO_ATTACH == false ]] || options+=(--auto-attach)
  fi
  [[ ! ${RHSM_ORGANIZATION:-} ]] || options+=("--org=$RHSM_ORGANIZATION")
  if [[ ${RHSM_SATELLITE:-} ]]; then
    options+=("--serverurl=https://$RHSM_SATELLITE/rhsm" "--baseurl=https://$RHSM_SATELLITE/pulp/content")
  fi
  # Red Hat's cloud images come with the subscription's repositories turned off.
  subscription-manager config --rhsm.manage_repos=1 && subscription-manager register "${options[@]}"
}

prepare_system() {
  # Most CNI and CSI plugins need this, and the binaries in /opt have no policy.
  if selinuxenabled 2>/dev/null; then
    setenforce 0
    sed -i 's/^SELINUX=enforcing/SELINUX=permissive/' /etc/selinux/config
  fi
  # Both rewrite the routes and rules that a CNI plugin owns.
  switch_off firewalld.service nm-cloud-setup.timer nm-cloud-setup.service
  if [[ -d /etc/NetworkManager/conf.d ]]; then
    printf '[keyfile]\nunmanaged-devices+=%s\n' \
      "$(printf 'interface-name:%s;' 'cali*' 'tunl*' 'vxlan*' 'flannel*' 'cni*' 'cilium*' 'lxc*' 'eni*')" \
      >/etc/NetworkManager/conf.d/drover.conf
    systemctl reload NetworkManager || true
  fi
  [[ $UNATTENDED_UPGRADES == true ]] || switch_off dnf-automatic{,-install}.timer yum-cron.service
  # Amazon Linux 2023 is locked to its image's release, and sees no update until that lock is lifted.
  if [[ $SYSTEM == amzn2023 && ($UNATTENDED_UPGRADES == true || $DIST_UPGRADE == true) ]]; then
    mkdir -p /etc/dnf/vars
    echo latest >/etc/dnf/vars/releasever
  fi
  [[ ! ${RHSM_ACTIVATION_KEY:-}${RHSM_USER:-} ]] || retry subscription subscribe
}

upgrade_system() {
  retry packages yum -y upgrade
}

install_packages() {
  local packages=(nfs-utils tar) config=/etc/containerd/config.toml
  case $SYSTEM in
  amzn2) packages+=(containerd iptables) ;;
  amzn2023) packages+=(containerd iptables-nft) ;;
  *) packages+=(iptables-nft) ;;
  esac
  retry packages yum -y install "${packages[@]}"
  # rpm may have moved the configuration aside for the package's own.
  [[ ! -e $config.rpmorig ]] || mv "$config.rpmorig" "$config"

  [[ $UNATTENDED_UPGRADES == true ]] || return 0
  if [[ $SYSTEM == amzn2 ]]; then
    retry packages yum -y install yum-cron
    sed -i 's/^apply_updates.*/apply_updates = yes/' /etc/yum/yum-cron.conf
    systemctl enable --now yum-cron.service
  else
    retry packages yum -y install dnf-automatic
    behind_proxy dnf-automatic-install.service
    systemctl enable --now dnf-automatic-install.timer
  fi
}
