//! The Price List API and EC2's spot prices, in the shapes and units that AWS documents. The figures are the lab's own.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::account::{REGION, ZONES};
use super::wire::Params;
use crate::cluster::Object;

/// Small pages make every listing take several requests.
const PER_PAGE: usize = 3;

/// US dollars an hour for Linux: on demand, and as spot in the first zone. Each further zone costs a tenth of a cent more.
const INSTANCES: [(&str, f64, f64); 9] = [
    ("t3.medium", 0.05, 0.02),
    ("t3.large", 0.1, 0.04),
    ("m5.large", 0.12, 0.03),
    ("m5a.large", 0.11, 0.07),
    ("m6a.large", 0.1, 0.05),
    ("m6i.large", 0.13, 0.04),
    ("m7a.large", 0.15, 0.08),
    ("m7i.large", 0.14, 0.06),
    ("m6i.xlarge", 0.26, 0.08),
];
const RHEL_SURCHARGE: f64 = 0.03;

/// The type of volume, the group, the unit and its price.
const VOLUMES: [(&str, &str, &str, f64); 8] = [
    ("gp3", "", "GB-Mo", 0.08),
    ("gp3", "EBS IOPS", "IOPS-Mo", 0.005),
    ("gp3", "EBS Throughput", "GiBps-mo", 40.96),
    ("gp2", "", "GB-Mo", 0.1),
    ("io2", "", "GB-month", 0.125),
    ("io2", "EBS IOPS", "IOPS-Mo", 0.06),
    ("io2", "EBS IOPS Tier 2", "IOPS-Mo", 0.04),
    ("io2", "EBS IOPS Tier 3", "IOPS-Mo", 0.03),
];

fn product(service: &str, mut attributes: Value, unit: &str, dollars: f64) -> Value {
    attributes["regionCode"] = REGION.into();
    let dimension =
        json!({"unit": unit, "beginRange": "0", "endRange": "Inf", "pricePerUnit": {"USD": format!("{dollars:.10}")}});
    let term = json!({"priceDimensions": {"SKU.TERM.RATE": dimension}, "sku": "SKU", "termAttributes": {}});
    json!({"serviceCode": service, "product": {"sku": "SKU", "attributes": attributes}, "terms": {"OnDemand": {"SKU.TERM": term}}})
}

fn products() -> Vec<Value> {
    let mut all = Vec::new();
    for (name, dollars, _) in INSTANCES {
        let linux = json!({
            "instanceType": name, "operatingSystem": "Linux", "tenancy": "Shared", "preInstalledSw": "NA",
            "capacitystatus": "Used", "marketoption": "OnDemand",
        });
        // The others follow the plain one, so that a query which lacks a filter ends with a wrong price.
        for (field, value, dollars) in [
            ("tenancy", "Shared", dollars),
            ("operatingSystem", "RHEL", dollars + RHEL_SURCHARGE),
            ("tenancy", "Dedicated", 2.0 * dollars),
            ("preInstalledSw", "SQL Web", 9.0),
            ("capacitystatus", "UnusedCapacityReservation", 9.0),
            ("marketoption", "CapacityBlock", 9.0),
        ] {
            let mut attributes = linux.clone();
            attributes[field] = value.into();
            all.push(product("AmazonEC2", attributes, "Hrs", dollars));
        }
    }
    let volume = |(kind, group, unit, dollars)| {
        product("AmazonEC2", json!({"volumeApiName": kind, "group": group}), unit, dollars)
    };
    all.extend(VOLUMES.map(volume));
    for (usage, dollars) in [("EUC1-PublicIPv4:InUseAddress", 0.005), ("EUC1-PublicIPv4:IdleAddress", 9.0)] {
        all.push(product("AmazonVPC", json!({"usagetype": usage}), "Hrs", dollars));
    }
    all
}

fn page(all: Vec<Value>, token: Option<&str>) -> (Vec<Value>, Option<String>) {
    let start = token.and_then(|token| token.parse().ok()).unwrap_or(0);
    let next = (start + PER_PAGE < all.len()).then(|| (start + PER_PAGE).to_string());
    (all.into_iter().skip(start).take(PER_PAGE).collect(), next)
}

pub(super) fn get_products(request: &Value) -> Value {
    let passes = |product: &Value, filter: &Value| {
        let (has, wanted) = (product["product"]["attributes"][filter.text("/Field")].as_str(), filter.text("/Value"));
        has.is_some_and(|has| match filter.text("/Type") {
            "ANY_OF" => wanted.len() <= 1024 && wanted.split(',').any(|value| value == has),
            "CONTAINS" => has.contains(wanted),
            _ => has == wanted,
        })
    };
    let mut all = products();
    all.retain(|it| {
        it["serviceCode"] == request["ServiceCode"] && request.items("/Filters").iter().all(|filter| passes(it, filter))
    });
    let (found, next) =
        page(all.iter().map(|product| product.to_string().into()).collect(), request["NextToken"].as_str());
    json!({"FormatVersion": "aws_v1", "PriceList": found, "NextToken": next})
}

/// Each price is followed by the one that it replaced. The last page has an empty token.
pub(super) fn describe_spot_price_history(params: &Params) -> Value {
    let (types, wanted) = (params.list("InstanceType"), params.list("ProductDescription"));
    let products =
        BTreeMap::from([("Linux/UNIX", 0.0), ("Red Hat Enterprise Linux", RHEL_SURCHARGE), ("Windows", 9.0)]);
    let mut all = Vec::new();
    for (name, _, dollars) in INSTANCES.into_iter().filter(|(name, ..)| types.contains(name)) {
        for (product, surcharge) in products.iter().filter(|(it, _)| wanted.is_empty() || wanted.contains(it)) {
            for (step, zone) in (0..).zip(ZONES) {
                let now = dollars + surcharge + 0.001 * f64::from(step);
                all.extend([(now, "2026-06-02T00:00:00Z"), (9.0, "2026-06-01T00:00:00Z")].map(|(price, time)| {
                    json!({
                        "instanceType": name, "availabilityZone": zone, "productDescription": product,
                        "spotPrice": format!("{price:.6}"), "timestamp": time,
                    })
                }));
            }
        }
    }
    let (rows, next) = page(all, params.get("NextToken"));
    json!({"spotPriceHistorySet": rows, "nextToken": next.unwrap_or_default()})
}
