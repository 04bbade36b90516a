#!/bin/bash
# Lets a node join from a download mirror that was stocked for an earlier drover, and tells the admin what to add.
# shellcheck disable=SC2154 # the earlier parts set the lower-case globals

# mirror_lacks NAME VERSION: whether the mirror says that it has no such download. S3 says so with 403. Any other failure
# is not a reason to run an older runtime.
mirror_lacks() {
  locate "$@"
  [[ $(get -o /dev/null "$DOWNLOAD_MIRROR/$sums" 2>&1) =~ \(22\).*40[34]|\(37\) ]]
}

# fall_back NAME VARIABLE EARLIER_VERSION: sets the variable to the earlier version, or else to nothing, which stands for
# the system's own. A version that the admin chose has no earlier version, and so is never replaced.
fall_back() {
  local url sums
  [[ $3 ]] && ! has "$1" "${!2}" && mirror_lacks "$1" "${!2}" || return 0
  local missing="$url $sums"
  if ! mirror_lacks "$1" "$3"; then
    printf -v "$2" %s "$3"
  elif [[ $SYSTEM == debian || $(command -v "$1") ]]; then
    printf -v "$2" %s ''
  else
    return 0
  fi
  say "note: this node runs an older $1, because the download mirror lacks $missing"
  echo "$missing" >>"$state/missing-downloads"
}

fall_back_to_mirrored_runtime() {
  rm -f "$state/missing-downloads"
  fall_back containerd CONTAINERD_VERSION "$EARLIER_CONTAINERD"
  fall_back runc RUNC_VERSION "$EARLIER_RUNC"
}

# drover reads the console only if a node does not join, so the list goes on the Node. It is only a warning, so a refusal
# does not hold up the setup.
report_missing_downloads() {
  [[ -e $state/missing-downloads ]] || return 0
  local files
  files=$(xargs <"$state/missing-downloads")
  api "/api/v1/nodes/$NODE_NAME" -f --retry 5 --cert "$client_certificate" -o /dev/null -X PATCH \
    -H 'Content-Type: application/merge-patch+json' \
    -d "{\"metadata\":{\"annotations\":{\"drover/missing-downloads\":\"$files\"}}}" || true
}
