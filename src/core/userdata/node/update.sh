#!/bin/bash
# The end of the script that updates a running node. `update.rs` puts the settings and the new files before it.
# Its first argument is the phase: `stage`, `switch` and `confirm` each run in a container, and the rest under systemd.
# shellcheck disable=SC2154,SC2034 # common.sh sets and reads the lower-case globals
# shellcheck disable=SC1090,SC1091,SC2030,SC2031 # userdata writes the sourced files, and staging has folders of its own

work=$state/update
# These two folders mirror the root. The old files stay until the next update, which may be one that goes back to them.
new=$work/new
old=$work/old
# It is empty if the update succeeded, and otherwise says what failed. An update that has a result never runs again.
result=$work/$UPDATE.result
boot_hook=/etc/systemd/system/drover-bootstrap.service.d/update.conf
containerd_config=/etc/containerd/config.toml
kubelet_config=/etc/kubernetes/kubelet.yaml
comes_up_within=300
# drover reads these exit codes.
went_back=3
needs_drain=4

# The packages are not part of an update.
install_packages() { :; }

files_of() {
  if [[ $1 == containerd ]]; then echo containerd containerd-shim-runc-v2 containerd-stress ctr; else echo "$1"; fi
}

# The file as drover wrote it, before containerd converted it.
original() {
  if [[ $1 == "$containerd_config" && -e $1.v2 ]]; then echo "$1.v2"; else echo "$1"; fi
}

# drover's files are all older than instance.env, so a newer one was edited by a command or an operator.
stage_files() {
  local mode path change content
  while read -r mode path change content; do
    if [[ $path -nt $etc/instance.env ]]; then
      [[ $change == same ]] || fail "edited: $path was edited on this node, and the update would undo that"
    elif [[ $change == gone ]]; then
      echo "$path" >>"$work/gone"
    else
      base64 -d <<<"$content" | store "$new$path"
      chmod "$mode" "$new$path"
      [[ ! -e $path || $(<"$new$path") != "$(<"$(original "$path")")" ]] || rm "$new$path"
    fi
  done <<<"$FILES"
}

# A new node would run the system's own runtime, so the downloads that hide it go.
drop_downloaded_runtime() {
  local name file
  [[ $CONTAINERD_SOURCE != download ]] && containerd_suits || return 0
  for name in containerd runc; do
    [[ -e $installed/$name && ($name != runc || $RUNC_SOURCE != download) ]] || continue
    rm "$installed/$name"
    echo "${installed#"$new"}/$name" >>"$work/gone"
    for file in $(files_of $name); do echo "${bin#"$new"}/$file" >>"$work/gone"; done
  done
}

# Going back needs no download.
reuse_old_downloads() {
  local name version file
  while read -r name version _; do
    if [[ $name != cni ]] && ! has "$name" "$version" && installed=$old${installed#"$new"} has "$name" "$version"; then
      for file in $(files_of "$name"); do
        [[ ! -e $old${bin#"$new"}/$file ]] || cp -p "$old${bin#"$new"}/$file" "$bin"
      done
      echo "$version" >"$installed/$name"
    fi
  done <<<"$DOWNLOADS"
}

# Runs a new node's own `software` stage, with the folders of the update in place of the real ones.
stage_software() (
  PATH=${PATH#"$bin":}
  mkdir -p "$new$bin"
  cp -rp "$installed" "$new$installed"
  bin=$new$bin installed=$new$installed plugins=$new$plugins
  report_errors
  reuse_old_downloads
  drop_downloaded_runtime
  software
  wait
)

stage_all() {
  [[ ! -e $work/$UPDATE.staged ]] || return 0
  [[ -e $installed/kubelet ]] || fail "too old: this node was not set up by drover 0.2.0 or later"
  rm -rf "$new" "$work"/*.staged
  : >"$work/gone"
  stage_files
  stage_software
  find "$new" -type f -exec sync {} +
  : >"$work/$UPDATE.staged"
}

# The settings that decide which pods a kubelet admits, and that can differ from the node's although the template does not.
admission_settings() {
  tr -d ' \n' <"$1" | grep -oE '"(maxPods|kubeReserved|systemReserved|featureGates)":(\{[^}]*\}|[0-9]+)' || true
}

phase_stage() {
  local running
  [[ ! -e $result ]] || return 0
  stage_all
  [[ ! -e $new$kubelet_config || $(admission_settings "$new$kubelet_config") == "$(admission_settings $kubelet_config)" ]] ||
    exit $needs_drain
  running=$(version_of containerd)
  [[ ! -e $new$bin/containerd || $(<"$new$installed/containerd") == "${running%.*}".* ]] || exit $needs_drain
}

# put SOURCE PATH: a program that is running keeps the file that it has.
put() {
  [[ ! $1 -ef $2 ]] || return 0
  mkdir -p "${2%/*}"
  rm -f "$2.part"
  ln "$1" "$2.part" 2>/dev/null || { cp -p "$1" "$2.part" && sync "$2.part"; }
  mv -f "$2.part" "$2"
}

# Lists the paths that the update touches, and keeps their files.
keep_old_files() {
  local path
  (cd "$new" && find . -type f | cut -c2-) | cat - "$work/gone" >"$work/paths"
  ! grep -qE '/bin/containerd$|/config\.toml$|/containerd\.service$|/proxy\.env$' "$work/paths" ||
    printf '%s\n' $containerd_config $containerd_config.v2 >>"$work/paths"
  rm -rf "$old"
  while read -r path; do
    [[ ! -e $path ]] || put "$path" "$old$path"
  done <"$work/paths"
}

changes_containerd() {
  grep -qx $containerd_config "$work/paths"
}

use_new_files() {
  local path
  # Another release of containerd converts the configuration anew.
  if changes_containerd && [[ -e $containerd_config.v2 && ! $containerd_config -nt $etc/instance.env ]]; then
    mv "$containerd_config.v2" $containerd_config
  fi
  while read -r path; do rm -f "$path"; done <"$work/gone"
  while read -r path; do
    [[ ! -e $new$path ]] || put "$new$path" "$path"
  done <"$work/paths"
  # A node of 0.2.0 has its certificate, and no record of this stage.
  touch "$state/certificate"
  ! changes_containerd || end_own_pod
}

# The kubelet then has to give the pod a new sandbox, which tests more of the runtime than a new container does.
end_own_pod() {
  local process
  [[ -s $work/pod ]] || return 0
  while IFS=/ read -r _ _ process _; do
    kill -KILL "$process" || true
  done < <(grep -lsFf "$work/pod" /proc/[0-9]*/cgroup)
}

use_old_files() {
  local path
  while read -r path; do
    if [[ -e $old$path ]]; then put "$old$path" "$path"; else rm -f "$path"; fi
  done <"$work/paths"
}

# A kubelet may refuse the checkpoints of another, which are of use only while pods run.
forget_checkpoints() {
  [[ ! -e $work/$UPDATE.drained ]] || rm -f /var/lib/kubelet/{cpu,memory,dra}_manager_state
}

# restart FUNCTION: the function puts the files in place while the kubelet is stopped. Containers keep running.
restart() {
  systemctl stop kubelet.service
  "$1"
  forget_checkpoints
  systemctl daemon-reload
  kernel
  ! changes_containerd || runtime
  kubelet
}

# A kubelet also fails when a plugin of containerd does.
latest_errors() {
  kubelet_errors
  ! changes_containerd || logs containerd --since=-2min | grep -a 'failed to load plugin' | quoted 1 || true
}

# Only a kubelet and a runtime that work can start the container that confirms the update. Without the API server that
# cannot happen, so such time does not count.
await_kubelet() {
  local deadline=$((SECONDS + comes_up_within)) node
  until [[ -e $run/$UPDATE.confirmed ]] && node=$(get_node) &&
    [[ $node == *'"reason":"KubeletReady"'* && $node == *"\"kubeletVersion\":\"v$KUBELET_VERSION"[\"+-]* ]]; do
    [[ $(systemctl show -p NRestarts kubelet.service) != NRestarts=[2-9] ]] || fail "kubelet: it keeps exiting" "$(latest_errors)"
    if ((SECONDS >= deadline)); then
      ! healthy || api /healthz -o /dev/null >/dev/null || { deadline=$((SECONDS + comes_up_within)) && continue; }
      fail "kubelet: it was not Ready and starting containers after ${comes_up_within}s" "$(latest_errors)"
    fi
    sleep 0.2
  done
}

# finish TEXT
finish() {
  printf %s "$1" >"$result.part"
  sync /etc "$bin" "$result.part"
  mv "$result.part" "$result"
  rm -rf "$new" "$boot_hook" "$work"/{script,gone,paths,pod,*.staged,*.drained}
}

# Each attempt is a process of its own, because `set -e` does not apply where a status is tested.
attempt() {
  bash "$work/script" "$1" 9>&-
}

phase_try() {
  stage_all
  keep_old_files
  mkdir -p "${boot_hook%/*}"
  printf '[Service]\nExecStartPre=-/bin/bash %s interrupted\n' "$work/script" >"$boot_hook"
  sync "$boot_hook" "$work"/{script,paths}
  restart use_new_files
  : >"$run/$UPDATE.switched"
  await_kubelet
  report_runc
}

phase_undo() {
  restart use_old_files
}

phase_run() {
  local failure=
  [[ ! -e $result ]] || return 0
  # The hook is still there if an earlier run was killed.
  if [[ -e $boot_hook ]]; then
    failure="drover: failed interrupted: the update was killed"
  elif ! attempt try; then
    failure=$(cat "$run"/failure.* 2>/dev/null) || failure="drover: failed script: see the journal"
  fi
  [[ ! $failure || ! -e $boot_hook ]] || attempt undo || true
  finish "$failure"
}

# At boot, before the kubelet starts.
phase_interrupted() {
  [[ -e $boot_hook ]] || return 0
  if [[ -e $result ]]; then
    rm "$boot_hook"
    return
  fi
  use_old_files
  forget_checkpoints
  systemctl daemon-reload
  finish "drover: failed interrupted: the node restarted during the update"
}

# await FILE: the work runs under systemd, where it goes on whatever happens to the container, the kubelet and drover.
await() {
  local unit=drover-update-$UPDATE.service
  until [[ -e $1 || -e $result ]]; do
    if ! systemctl -q is-active "$unit"; then
      base64 -d <<<"$DROVER_UPDATE" | gzip -d | store "$work/$UPDATE.script"
      systemctl reset-failed "$unit" &>/dev/null || true
      systemd-run --quiet --unit="$unit" /bin/bash "$work/$UPDATE.script" run
    fi
    sleep 0.1
  done
}

# phase_switch IS_DRAINED
phase_switch() {
  [[ $1 == false || -e $result ]] || : >"$work/$UPDATE.drained"
  grep -oE 'pod[0-9a-f_-]{36}' /proc/self/cgroup | sort -u >"$work/pod" || true
  await "$run/$UPDATE.switched"
}

phase_confirm() {
  [[ ! -e $run/$UPDATE.switched ]] || : >"$run/$UPDATE.confirmed"
  await "$result"
  [[ -s $result ]] || return 0
  cat "$result"
  exit $went_back
}

update() {
  console=/dev/null
  mkdir -p "$run" "$work"
  chmod 700 "$work"
  report_errors
  export HOME=/root
  set -a
  source <(grep -is '^[a-z]*_proxy=' /etc/environment)
  source "$etc/instance.env"
  [[ ! -e $etc/proxy.env ]] || source "$etc/proxy.env"
  set +a
  if [[ $1 == stage || $1 == run ]]; then
    exec 9>"$run/update.lock"
    flock 9
    rm -f "$run"/failure.*
    [[ $1 == stage ]] || mv "$work/$UPDATE.script" "$work/script"
  fi
  "phase_$1" "${2:-}"
}

# Tests source this file for its functions.
[[ ${BASH_SOURCE[0]:-$0} != "$0" ]] || update "$@"
