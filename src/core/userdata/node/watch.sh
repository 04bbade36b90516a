#!/bin/bash
# Follows the kubelet until its Node is ready, and tells the console what it is waiting for.
# shellcheck disable=SC2154 # common.sh sets the lower-case globals

client_certificate=/var/lib/kubelet/pki/kubelet-client-current.pem
# shellcheck disable=SC2034 # the other parts read it
kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf

logs() {
  journalctl -q -b --no-pager -o cat -u "$1" "${@:2}" -n 2000 || true
}

# The latest errors, without repeats, stack traces, usage text or the errors that every kubelet logs as it joins.
kubelet_errors() {
  logs kubelet --since=-2min |
    grep -aiE '^([EF][0-9]{4} |error|panic|unknown|invalid)|fail|denied|exited' |
    grep -avE '^\s|^Flag |system:anonymous|node \\?"[^ ]*" not found|[Ee]viction manager|Failed with result' |
    tac | awk '{ key = $0; gsub(/[0-9]/, "", key) } !seen[key]++' | tac | quoted 8 || true
}

healthy() {
  curl -fs --noproxy '*' --max-time 5 -o /dev/null http://127.0.0.1:10248/healthz
}

api() {
  curl -gsS --max-time 10 --cacert /etc/kubernetes/pki/ca.crt "${@:2}" "$API_SERVER$1" 2>&1
}

get_node() {
  api "/api/v1/nodes/$NODE_NAME?pretty=false" -f --cert "$client_certificate"
}

# A Node's status has the version of containerd, and not that of runc.
report_runc() {
  api "/api/v1/nodes/$NODE_NAME" --cert "$client_certificate" -X PATCH -H Content-Type:application/merge-patch+json \
    -d '{"metadata":{"annotations":{"drover/runc-version":"'"$(version_of runc)"'"}}}' >/dev/null || true
}

# This check and the next print what is missing and fail, or succeed in silence.
registered() {
  local answer
  get_node >/dev/null && return
  # The kubelet may be down because the API server is, so that comes first.
  if ! answer=$(api /healthz -o /dev/null); then
    echo "api-server $API_SERVER: ${answer%%$'\n'*}"
  elif ! healthy; then
    echo kubelet
  else
    echo registration
  fi
  return 1
}

ready() {
  local node
  if ! node=$(get_node); then
    registered && echo registration
  elif [[ $node == *'"key":"node.cloudprovider.kubernetes.io/uninitialized"'* ]]; then
    echo cloud-controller
  elif [[ $node == *'"reason":"KubeletReady"'* ]]; then
    return 0
  elif ! healthy; then
    echo kubelet
  else
    echo "ready: $(sed -nE 's/.*"reason":"KubeletNotReady","message":"(([^"\\]|\\.)*)".*/\1/p' <<<"$node")"
  fi
  return 1
}

# A healthy join takes seconds and reports nothing. A slower one reports each change of what it waits for, and looks once
# a minute for errors that it has not reported. Numbers do not count as a change, since most are times. The console holds
# only 64 kB, so repeats would push the boot's log out of it.
wait_for() {
  local missing errors last='' seen='' began=$SECONDS looked=0
  until missing=$("$1"); do
    if ((SECONDS - began >= 5 * pause)) && [[ ${missing//[0-9]/} != "$last" || $((SECONDS - looked)) -ge $((30 * pause)) ]]; then
      errors=$(kubelet_errors) looked=$SECONDS
      if [[ ${missing//[0-9]/} != "$last" ]] || grep -qvxFf <(echo "$seen") <<<"${errors//[0-9]/}"; then
        say "waiting $missing" "$errors"
        last=${missing//[0-9]/} seen+=$'\n'${errors//[0-9]/}
      fi
    fi
    sleep $((SECONDS - began < 60 ? pause : 5 * pause))
  done
}

join() {
  # The kubelet has only just started, and a check now would take the CPU from it.
  sleep "$pause"
  wait_for registered
}

readiness() {
  wait_for ready
}

# systemd restarts a kubelet that exits. This restarts one that was healthy and then hangs for a minute.
health_check() {
  local misses
  while true; do
    until sleep $((5 * pause)) && healthy; do :; done
    misses=0
    while ((misses < 6)); do
      sleep $((5 * pause))
      if healthy; then misses=0; else misses=$((misses + 1)); fi
    done
    say "note: the kubelet is not healthy; restarting it unless it was stopped" "$(kubelet_errors)"
    systemctl try-restart kubelet.service
  done
}
