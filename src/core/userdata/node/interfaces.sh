#!/bin/bash
# Keeps the system away from the network interfaces that a CNI plugin attaches, such as the VPC CNI or Cilium.

interfaces() {
  local address rule=/run/systemd/network/00-drover.network
  # amazon-ec2-net-utils would put the pods' addresses on the host.
  if [[ -e /usr/lib/systemd/system/policy-routes@.service ]]; then
    mask policy-routes@.service refresh-policy-routes@.{service,timer}
    systemctl stop 'policy-routes@*' 'refresh-policy-routes@*'
    systemctl daemon-reload
  fi
  # On Amazon Linux 2, ec2-net-utils would add routes for them.
  [[ ! -e /etc/udev/rules.d/53-ec2-network-interfaces.rules ]] || rpm -e --nodeps ec2-net-utils
  address=$(grep -ilx "$(metadata mac)" /sys/class/net/*/address | sed -n 1p) || return 0
  # The rule is for this boot only, since in an image it could cut off another instance's primary interface. It does not
  # say `Name=!`, which would match the primary interface by its alternative names.
  mkdir -p "${rule%/*}"
  printf '[Match]\nDriver=ena ixgbevf vif\nProperty=!IFINDEX=%s\n[Link]\nUnmanaged=yes\n' "$(<"${address%/*}/ifindex")" >"$rule"
  ! systemctl -q is-active systemd-networkd.service || networkctl reload
}
