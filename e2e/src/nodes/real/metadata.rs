//! The instance metadata service, version 2 only. It knows a caller by its address.

use std::net::SocketAddr;

use axum::Router;
use axum::extract::{ConnectInfo, Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, put};
use serde_json::json;

use crate::aws::{Aws, Instance};
use crate::cluster::Object;

pub(super) const PORT: u16 = 8169;

type Answer = Result<Vec<u8>, StatusCode>;

pub(super) fn router(aws: Aws) -> Router {
    Router::new().route("/latest/api/token", put(issue_token)).route("/{version}/{*path}", get(read)).with_state(aws)
}

fn caller(aws: &Aws, address: SocketAddr) -> Result<Instance, StatusCode> {
    let address = address.ip().to_string();
    aws.find(|instance| instance.private_address == address && instance.is_live()).ok_or(StatusCode::FORBIDDEN)
}

/// The hardware address of the instance's primary interface.
pub(super) fn mac(instance: &Instance) -> String {
    let octets = instance.private_address.split('.').map(|octet| format!(":{:02x}", octet.parse().unwrap_or(0_u8)));
    format!("02:00{}", octets.collect::<String>())
}

fn token(instance: &Instance) -> String {
    format!("token-of-{}", instance.id)
}

async fn issue_token(State(aws): State<Aws>, ConnectInfo(from): ConnectInfo<SocketAddr>, headers: HeaderMap) -> Answer {
    let seconds = headers.get("x-aws-ec2-metadata-token-ttl-seconds").and_then(|ttl| ttl.to_str().ok()?.parse().ok());
    match seconds {
        Some(1..=21_600) => Ok(token(&caller(&aws, from)?).into()),
        _ => Err(StatusCode::BAD_REQUEST),
    }
}

async fn read(
    State(aws): State<Aws>,
    ConnectInfo(from): ConnectInfo<SocketAddr>,
    Path((_version, path)): Path<(String, String)>,
    headers: HeaderMap,
) -> Answer {
    let instance = caller(&aws, from)?;
    if headers.get("x-aws-ec2-metadata-token").is_none_or(|shown| *shown != token(&instance)) {
        return Err(StatusCode::UNAUTHORIZED);
    }
    let value = match path.as_str() {
        "user-data" => return Ok(instance.user_data.to_vec()),
        "meta-data/mac" => return Ok(mac(&instance).into()),
        "meta-data/identity-credentials/ec2/security-credentials/ec2-instance" => {
            return Ok(format!("{:#}", instance.identity_keys()).replace("\": ", "\" : ").into());
        }
        "meta-data/iam/security-credentials/" => instance.role().ok_or(StatusCode::NOT_FOUND)?,
        path if path.starts_with("meta-data/iam/security-credentials/") => {
            return Ok(instance.role_keys().to_string().into());
        }
        "dynamic/instance-identity/document" => {
            let (id, region, zone) = (&instance.id, &instance.region, &instance.zone);
            return Ok(json!({"instanceId": id, "region": region, "availabilityZone": zone}).to_string().into());
        }
        // cloud-init reads whatever these list.
        "dynamic/instance-identity" | "dynamic/instance-identity/" => "document",
        "meta-data/" => "instance-id\nlocal-hostname\nplacement/",
        "meta-data/placement/" => "availability-zone",
        "meta-data/instance-id" => &instance.id,
        "meta-data/instance-type" => instance.details.text("/instanceType"),
        "meta-data/local-ipv4" => &instance.private_address,
        "meta-data/placement/availability-zone" => &instance.zone,
        "meta-data/placement/region" => &instance.region,
        // As under a DHCP option set with a domain of its own: a node must not take this for its name.
        "meta-data/local-hostname" | "meta-data/hostname" => "worker.lab.invalid",
        _ => return Err(StatusCode::NOT_FOUND),
    };
    Ok(value.into())
}
