#!/bin/bash
# Debian and Ubuntu.

# needrestart would otherwise restart this very script.
export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1

apt_get() {
  local options=(-qy -o DPkg::Lock::Timeout=120 -o Acquire::http::Timeout=20 -o Dpkg::Options::=--force-confold)
  # Translations are as large as the index of packages, and nothing here reads them.
  options+=(-o Acquire::Languages=none)
  # This finishes an install that a reboot interrupted.
  dpkg --force-confold --configure -a || true
  # One unreachable repository need not stop the install. Its error is kept, because it may explain a failed install.
  local update
  update=$(apt-get "${options[@]}" update 2>&1) || true
  apt-get "${options[@]}" "$@" && return
  grep -m2 '^[EW]:' <<<"$update"
  return 1
}

trust() {
  install -Dm644 "$1" /usr/local/share/ca-certificates/drover.crt
  update-ca-certificates
}

prepare_system() {
  local on=1
  if [[ $UNATTENDED_UPGRADES == false ]]; then
    on=0
    systemctl disable --no-reload --now apt-daily.timer apt-daily-upgrade.timer &>/dev/null || true
  fi
  printf 'APT::Periodic::%s "%s";\n' Update-Package-Lists $on Unattended-Upgrade $on >/etc/apt/apt.conf.d/99drover
  # nfs-common brings rpcbind, which listens on every address. NFS version 4 does not need it.
  mask rpcbind.socket rpcbind.service
}

upgrade_system() {
  retry packages apt_get dist-upgrade
}

# Installs what every node needs, and the packages in its arguments.
install_packages() {
  local packages=(iptables nfs-common "$@")
  # With AppArmor on, containerd needs its parser.
  [[ ! -d /sys/kernel/security/apparmor ]] || packages+=(apparmor)
  if [[ $UNATTENDED_UPGRADES == true ]]; then
    packages+=(unattended-upgrades)
    behind_proxy apt-daily.service
    behind_proxy apt-daily-upgrade.service
  fi
  # shellcheck disable=SC2016 # dpkg-query expands it
  [[ $(dpkg-query -Wf '${db:Status-Status}\n' "${packages[@]}" 2>&1 | sort -u) == installed ]] ||
    retry packages apt_get install --no-install-recommends "${packages[@]}"
}
