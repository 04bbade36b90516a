#!/bin/bash
# Gets the kubelet's client certificate, and the files that were withheld from the userdata. The bootstrap token only
# lets the node ask. drover approves the request when STS confirms which instance has signed for it.
# `retry` turns `set -e` off, so each step is checked.
# shellcheck disable=SC2154 # the other parts set the lower-case globals

sha256() {
  sha256sum | cut -c-64
}

# hmac KEY TEXT
hmac() {
  printf %s "$2" | openssl dgst -sha256 -mac HMAC -macopt "$1" | sed 's/.* //'
}

# json_text NAME JSON: prints the last string whose name ends in NAME, which is a pattern.
json_text() {
  sed -nE "s/.*$1\" *: *\"(([^\"\\\\]|\\\\.)*)\".*/\\1/p" <<<"$2"
}

# prove REQUEST_HASH: signs a call of sts:GetCallerIdentity with the instance identity role, which every instance has.
# drover builds the same call from the printed values and from its own hash of the request, in `aws/sts.rs`.
prove() {
  local keys now scope session key part text
  local headers='content-type;host;x-amz-date;x-amz-security-token;x-drover-request'
  keys=$(<"$run/ec2-instance") now=$(date -u +%Y%m%dT%H%M%SZ)
  scope=${now%T*}/$REGION/sts/aws4_request session=$(json_text '"Token' "$keys")
  key=key:AWS4$(json_text SecretAccessKey "$keys")
  for part in ${scope//\// }; do
    key=hexkey:$(hmac "$key" "$part")
  done
  printf -v text '%s\n' POST / '' content-type:application/x-www-form-urlencoded "host:$STS_HOST" "x-amz-date:$now" \
    "x-amz-security-token:$session" "x-drover-request:$1" '' "$headers"
  text+=$(printf 'Action=GetCallerIdentity&Version=2011-06-15' | sha256)
  printf -v text 'AWS4-HMAC-SHA256\n%s\n%s\n%s' "$now" "$scope" "$(printf %s "$text" | sha256)"
  echo "$now $(json_text AccessKeyId "$keys") $(hmac "$key" "$text") $session"
}

# as_token PATH OPTION...: sets `answer` to the API server's reply about certificate requests.
as_token() {
  answer=$(api "/apis/certificates.k8s.io/v1/certificatesigningrequests$1?pretty=false" -f "${@:2}" \
    -H @<(sed -n 's/^ *token: "\(.*\)"/Authorization: Bearer \1/p' "$kubeconfig")) && return
  echo "api-server $API_SERVER: ${answer%%$'\n'*}"
  return 1
}

# store PATH: the date makes `discard_other_instance` delete the file from an image of this node.
store() {
  mkdir -p "${1%/*}" && rm -f "$1" && (umask 077 && cat >"$1") && touch -d @0 "$1"
}

# receive PUBLIC_KEY CIPHERTEXT: the reverse of `Withheld::encrypt`.
receive() {
  local secret mode path content
  base64 -d <<<"$1" >"$run/peer" || return
  secret=$(openssl pkeyutl -derive -inkey "$run/key" -peerform DER -peerkey "$run/peer" | sha512sum) || return
  base64 -d <<<"$2" | openssl enc -d -aes-256-ctr -K "${secret:0:64}" -iv "${secret:64:32}" | gzip -d |
    while read -r mode path content; do
      base64 -d <<<"$content" | store "$path" && chmod "$mode" "$path" || return
      [[ $path != *.service ]] || systemctl daemon-reload
    done
}

request_certificate() {
  local request hash name answer try files
  (umask 077 && read_metadata identity-credentials/ec2/security-credentials/ec2-instance) || return
  openssl ecparam -name prime256v1 -genkey -noout | store "$run/key" || return
  request=$(openssl req -new -sha256 -key "$run/key" -subj "/O=system:nodes/CN=system:node:$NODE_NAME") || return
  hash=$(sha256 <<<"$request")
  name=${PROVIDER_ID##*/}-${hash:0:16}
  as_token '' -H Content-Type:application/json -d '{"metadata":{"name":"'"$name"'","annotations":{"drover/identity-proof":"'"$(prove "$hash")"'"}},"spec":{"request":"'"$(base64 -w0 <<<"$request")"'","signerName":"kubernetes.io/kube-apiserver-client-kubelet","usages":["digital signature","client auth"]}}' || return
  # The pause grows to ten seconds. After about eight minutes a new request is made, because a signature lasts fifteen.
  for try in {0..99}; do
    sleep $((try / 10)).05
    as_token "/$name" || return
    [[ $answer != *'"certificate":"'* ]] || break
    if [[ $answer =~ \"type\":\"(Denied|Failed)\" ]]; then
      echo "denied: $(json_text message "$answer")"
      # The long pause keeps a pool that is always denied from filling the API server with requests.
      sleep $((15 * pause))
      return 1
    fi
    ((try != 20)) || say "waiting certificate"
  done
  [[ $answer == *'"certificate":"'* ]] || return
  if [[ $HAS_WITHHELD_FILES == true ]]; then
    read -ra files <<<"$(json_text 'WithheldFiles"[^}]*"message' "$answer")"
    ((${#files[@]})) || { echo "approved without its files" && return 1; }
    receive "${files[@]}" || return
  fi
  json_text '"certificate' "$answer" | base64 -d | cat - "$run/key" | store "$etc/client.pem"
}

certificate() {
  [[ -e $client_certificate ]] || retry certificate request_certificate
  rm -f "$run"/{key,ec2-instance}
}
