#!/bin/bash
# Registers RHEL with Red Hat or a Satellite server.

register_subscription() {
  retry subscription subscribe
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
