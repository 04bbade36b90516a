#!/bin/bash
# Makes sshd accept the users of the pool's certificate authority.
# shellcheck disable=SC2154 # common.sh sets the lower-case globals

trust_ssh_ca() {
  local line="TrustedUserCAKeys $etc/ssh-ca.pub" config=/etc/ssh/sshd_config
  [[ -e $config ]] || return 0
  # sshd takes the first value, and older ones have no drop-in directory.
  if grep -qi '^Include /etc/ssh/sshd_config.d/' $config; then
    mkdir -p $config.d
    echo "$line" >$config.d/10-drover.conf
  else
    grep -qxF "$line" $config || sed -i "1i $line" $config
  fi
  systemctl try-restart sshd.service || systemctl try-restart ssh.service || true
}
