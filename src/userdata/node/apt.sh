#!/bin/bash
# Debian and Ubuntu.

# needrestart would otherwise restart this very script.
export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1

apt_get() {
  local options=(-qy -o DPkg::Lock::Timeout=120 -o Acquire::http::Timeout=20 -o Dpkg::Options::=--force-confold)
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
  local on=0
  if [[ $UNATTENDED_UPGRADES == true ]]; then
    on=1
  else
    switch_off apt-daily.timer apt-daily-upgrade.timer
  fi
  printf 'APT::Periodic::%s "%s";\n' Update-Package-Lists $on Unattended-Upgrade $on >/etc/apt/apt.conf.d/99drover
}

upgrade_system() {
  retry packages apt_get dist-upgrade
}

install_packages() {
  local packages=(containerd iptables nfs-common)
  # With AppArmor on, containerd needs its parser.
  [[ ! -d /sys/kernel/security/apparmor ]] || packages+=(apparmor)
  if [[ $UNATTENDED_UPGRADES == true ]]; then
    packages+=(unattended-upgrades)
    behind_proxy apt-daily.service
    behind_proxy apt-daily-upgrade.service
  fi
  retry packages apt_get install --no-install-recommends "${packages[@]}"
}
