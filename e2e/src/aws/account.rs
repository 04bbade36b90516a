//! What the mock account holds from the start.

use serde_json::{Value, json};

use super::eks::{CLUSTER_SECURITY_GROUP, EksImage};

pub const ACCOUNT: &str = "123456789012";
/// The administrator's key. IAM checks the calls of every other key.
pub const ACCESS_KEY: &str = "lab";
/// The key that the controller has, unless a test gives it another.
pub const CONTROLLER_KEY: &str = "drover";
pub const REGION: &str = "eu-central-1";
pub const CLUSTER_ID: &str = "demo";
pub const CLUSTER_TAG: &str = "kubernetes.io/cluster/demo";
pub const VPC: &str = "vpc-819f62e9";
pub const ZONES: [&str; 3] = ["eu-central-1a", "eu-central-1b", "eu-central-1c"];
/// One for each of [`ZONES`].
pub const SUBNETS: [&str; 3] = ["subnet-2bff4f43", "subnet-0bbbbbbbbbbbbbbbb", "subnet-0cccccccccccccccc"];
/// It has no cluster tag.
pub const SECURITY_GROUP: &str = "sg-0aaaaaaaaaaaaaaaa";
pub const INSTANCE_PROFILE: &str = "workers";
pub const AMI: &str = "ami-5970c436";

const CANONICAL: &str = "099720109477";
const AMAZON: &str = "137112412989";
const DEBIAN: &str = "136693071363";

/// Owner, root device, and the names for x86-64 and Arm, with `DATE` for the build's date.
#[rustfmt::skip]
const FAMILIES: [(&str, &str, [&str; 2]); 10] = [
    (CANONICAL, "/dev/sda1", [
        "ubuntu/images/hvm-ssd/ubuntu-jammy-22.04-amd64-server-DATE",
        "ubuntu/images/hvm-ssd/ubuntu-jammy-22.04-arm64-server-DATE",
    ]),
    (CANONICAL, "/dev/sda1", [
        "ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-amd64-server-DATE",
        "ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-arm64-server-DATE",
    ]),
    (CANONICAL, "/dev/sda1", [
        "ubuntu/images/hvm-ssd-gp3/ubuntu-resolute-26.04-amd64-server-DATE",
        "ubuntu/images/hvm-ssd-gp3/ubuntu-resolute-26.04-arm64-server-DATE",
    ]),
    (DEBIAN, "/dev/xvda", ["debian-12-amd64-DATE-2100", "debian-12-arm64-DATE-2100"]),
    (DEBIAN, "/dev/xvda", ["debian-13-amd64-DATE-2100", "debian-13-arm64-DATE-2100"]),
    (AMAZON, "/dev/xvda", ["al2023-ami-2023.9.DATE.0-kernel-6.1-x86_64", "al2023-ami-2023.9.DATE.0-kernel-6.1-arm64"]),
    (AMAZON, "/dev/xvda", [
        "amzn2-ami-kernel-5.10-hvm-2.0.DATE.0-x86_64-gp2",
        "amzn2-ami-kernel-5.10-hvm-2.0.DATE.0-arm64-gp2",
    ]),
    ("792107900819", "/dev/sda1", ["Rocky-9-EC2-Base-9.6-DATE.0.x86_64", "Rocky-9-EC2-Base-9.6-DATE.0.aarch64"]),
    ("309956199498", "/dev/sda1", [
        "RHEL-9.6.0_HVM-DATE-x86_64-0-Hourly2-GP3",
        "RHEL-9.6.0_HVM-DATE-arm64-0-Hourly2-GP3",
    ]),
    ("075585003325", "/dev/xvda", ["Flatcar-stable-4230.2.DATE-hvm", "Flatcar-stable-4230.2.DATE-arm64-hvm"]),
];

/// The date in the name of each family's newest genuine image.
pub const NEWEST_BUILD: &str = "20260601";
/// The same after [`Aws::publish_next_images`](super::Aws::publish_next_images).
pub const NEXT_BUILD: &str = "20260801";

/// Each family has an old build, the newest one, the next one, and a still newer look-alike from a stranger.
fn images() -> Vec<Value> {
    let image = |id: &str, name: &str, owner: &str, architecture: &str, root: &str, day: &str| {
        json!({
            "ami_id": id, "name": name, "owner_id": owner, "architecture": architecture, "public": true,
            "root_device_name": root, "root_device_type": "ebs", "virtualization_type": "hvm",
            "creation_date": format!("{}-{}-{}T00:00:00.000Z", &day[..4], &day[4..6], &day[6..]),
        })
    };
    let bionic = "ubuntu/images/hvm-ssd/ubuntu-bionic-18.04-amd64-server-20180814";
    let mut images = vec![image(AMI, bionic, CANONICAL, "x86_64", "/dev/sda1", "20180814")];
    for (publisher, root, names) in FAMILIES {
        for (name, architecture) in names.into_iter().zip(["x86_64", "arm64"]) {
            let genuine = ["20260101", NEWEST_BUILD, NEXT_BUILD].map(|day| (publisher, day));
            for (owner, day) in genuine.into_iter().chain([("999999999999", "20260901")]) {
                let id = format!("ami-{:017x}", images.len());
                images.push(image(&id, &name.replace("DATE", day), owner, architecture, root, day));
            }
        }
    }
    // Red Hat also publishes images for which the customer must bring a subscription.
    let unsubscribed = "RHEL-9.6.0_HVM-20260701-x86_64-0-Access2-GP3";
    images.push(image("ami-0acce552", unsubscribed, "309956199498", "x86_64", "/dev/sda1", "20260701"));
    images.extend(EksImage::all().iter().map(|it| image(&it.id, &it.name, AMAZON, "x86_64", "/dev/xvda", it.build)));
    images
}

pub(super) fn description() -> Value {
    let subnet =
        |n: usize| json!({"id": SUBNETS[n], "zone": ZONES[n], "network": format!("10.77.{}.0/18", 64 * (n + 1))});
    json!({
        "id": ACCOUNT, "region": REGION, "clusterTag": CLUSTER_TAG, "vpc": VPC, "network": "10.77.0.0/16",
        "subnets": [subnet(0), subnet(1), subnet(2)],
        "group": SECURITY_GROUP, "eksGroup": CLUSTER_SECURITY_GROUP, "profile": INSTANCE_PROFILE, "images": images(),
    })
}
