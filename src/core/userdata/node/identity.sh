#!/bin/bash
# Finds out which instance this is, and discards what an image has kept of another.
# shellcheck disable=SC2154 # common.sh sets the lower-case globals

# read_metadata PATH...: writes each value to a file in $run, which is named after the last part of its path.
read_metadata() {
  local endpoint=${AWS_EC2_METADATA_SERVICE_ENDPOINT:-http://169.254.169.254} token
  local ask=(get --noproxy '*' --max-time 10) requests=() path
  endpoint=${endpoint%/}/latest
  token=$("${ask[@]}" -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 300' "$endpoint/api/token") || return
  for path; do
    : >"$run/${path##*/}"
    requests+=(-o "$run/${path##*/}" "$endpoint/meta-data/$path")
  done
  # Starting curl takes longer than a request does. Its status is only that of the last one, so the files are checked.
  "${ask[@]}" -H "X-aws-ec2-metadata-token: $token" "${requests[@]}"
  for path; do
    [[ -s $run/${path##*/} ]] || { echo "no answer for $path" && return 1; }
  done
}

metadata() {
  local lines
  mapfile -t lines <"$run/$1"
  echo "${lines[0]}"
}

# The image was made from a node. With that node's kubeconfig and key, the kubelet would act as that node.
discard_other_instance() {
  say "note: the image has the identity of another instance; discarding it"
  systemctl stop kubelet.service
  rm -rf "${state:?}"/* /var/lib/kubelet/{kubeconfig,config.json,pki,*_state} /var/lib/kubelet-pki /var/lib/cni
  # This instance's userdata has written its own files since, so the older ones are the other instance's.
  find "$etc" -type f ! -newer "$etc/instance.env" ! -name instance.env -delete
}

# The host name follows DHCP, so the name that EC2 knows is worked out from the metadata.
identity() {
  local id name family addresses='' paths=(instance-id placement/availability-zone mac)
  [[ $NODE_ADDRESSES != *4* && $HOSTNAME_TYPE != ip-name ]] || paths+=(local-ipv4)
  [[ $NODE_ADDRESSES != *6* ]] || paths+=(ipv6)
  retry metadata read_metadata "${paths[@]}"
  id=$(metadata instance-id) name=$id
  if [[ -s $etc/instance.env ]]; then
    ! grep -q "/$id$" "$etc/instance.env" || return 0
    discard_other_instance
  fi
  [[ $HOSTNAME_TYPE != ip-name ]] || name=ip-$(metadata local-ipv4 | tr . -)
  for family in $NODE_ADDRESSES; do
    addresses+=,$(if [[ $family == 4 ]]; then metadata local-ipv4; else metadata ipv6; fi)
  done
  printf '%s\n' "NODE_NAME=$name.$NODE_DOMAIN" "NODE_IP=${addresses#,}" \
    "PROVIDER_ID=aws:///$(metadata availability-zone)/$id" >"$etc/instance.env"
}
