use serde_json::json;

use super::*;
use crate::api::fields::Reading;

fn read_config(config: Value) -> Result<Value, String> {
    let (reading, spec) = (Reading::new("default", None), json!({"kubeletConfig": config}));
    let config = read(&reading.object("", Some(&spec), os::FIELDS));
    reading.finish().0.or_value(config.into()).map_err(|problems| problems.to_string())
}

#[test]
fn every_line_of_the_table_is_read_and_every_refused_key_is_in_it() {
    assert_eq!(known_fields().count(), include_str!("fields.txt").lines().count());
    for (path, _) in REFUSED {
        assert!(known_fields().any(|known| known.path == path), "{path}");
    }
}

#[test]
fn false_and_zero_are_values_and_a_whole_file_may_be_pasted() {
    let settings = json!({
        "failSwapOn": false, "registryPullQPS": 0, "clusterDomain": "corp.example",
        "authentication": {"webhook": {"cacheTTL": "1m30s"}}, "logging": {"verbosity": 2},
    });
    let mut file = settings.clone();
    (file["apiVersion"], file["kind"], file["podPidsLimit"]) = (API_VERSION.into(), KIND.into(), Value::Null);
    assert_eq!(read_config(file), Ok(settings));
}

#[test]
fn a_bad_setting_is_named_with_its_fix() {
    for (config, error) in [
        (json!({"maxpods": 9}), "maxpods: unknown kubelet setting; did you mean maxPods?"),
        (json!({"memorySwap": {"swapBehaviour": "NoSwap"}}), "memorySwap.swapBehaviour: unknown kubelet setting; did"),
        (json!({"memorySwap.swapBehavior": "NoSwap"}), "memorySwap.swapBehavior: unknown"),
        (json!({"maxPods": "9"}), "maxPods: must be a whole number"),
        (json!({"memorySwap": true}), "memorySwap: must be a map"),
        (json!({"kubeReserved": {"cpu": 1}}), "kubeReserved: must be a map of strings"),
        (json!({"syncFrequency": "1d"}), "syncFrequency: must be a duration"),
        (json!({"authentication": {"anonymous": {"enabled": true}}}), "authentication.anonymous: cannot be set"),
        (json!({"authorization": {"mode": "AlwaysAllow"}}), "authorization.mode: cannot be set"),
        (json!({"serverTLSBootstrap": false}), "serverTLSBootstrap: cannot be set"),
        (json!({"featureGates": {"RotateKubeletServerCertificate": false}}), "featureGates.RotateKubeletServer"),
        (json!({"kind": "Pod"}), "kind: must be KubeletConfiguration"),
    ] {
        let found = read_config(config).unwrap_err();
        assert!(found.starts_with(&format!("kubeletConfig.{error}")), "{found}");
    }
}
