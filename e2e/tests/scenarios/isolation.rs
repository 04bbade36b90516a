//! Input that must not crash or stall drover. The simulation has the slow and failing calls.

use anyhow::{Result, ensure};
use drover_e2e::Lab;
use drover_e2e::cluster::NODES;
use drover_e2e::pool::Pool;
use serde_json::json;

/// Templates that the engine's own count of steps does not stop: two overflow the stack, and one compares for ever.
const HOSTILE_TEMPLATES: [&str; 3] = [
    "{% set n = namespace() %}{% set n.x = n %}{{ n }}",
    "{% set n = namespace(x=[]) %}{% for _ in range(20000) %}{% set n.x = [n.x] %}{% endfor %}{{ n.x }}",
    "{% set n = namespace(x=1, y=1) %}{% for _ in range(60) %}{% set n.x = [n.x, n.x] %}{% set n.y = [n.y, n.y] %}\
     {% endfor %}{{ n.x == n.y }}",
];

#[tokio::test]
async fn odd_objects_and_hostile_templates_stop_no_other_pool() -> Result<()> {
    let lab = Lab::start().await?;
    let shell = lab.shell()?;
    let nested = (0..130).fold(json!([]), |inner, _| json!([inner]));
    lab.cluster.apply(&Pool::new("nested", 1).provider_spec(json!({"deep": nested})).deployment().to_string()).await?;
    let condition = json!({"type": "Ready", "status": "True", "lastTransitionTime": "9999-12-31T23:59:59Z"});
    lab.cluster.create(NODES, &json!({"metadata": {"name": "odd"}, "status": {"conditions": [condition]}})).await?;
    let with_template = |name: &str, template: &str| {
        Pool::new(name, 1).provider_spec(json!({"operatingSystemSpec": {"userdataTemplate": template}}))
    };
    for (index, template) in HOSTILE_TEMPLATES.into_iter().enumerate() {
        let pool = with_template(&format!("hostile-{index}"), template);
        lab.write("pool.json", pool.deployment().to_string())?;
        shell.expect("drover validate -f pool.json", 1, &["userdataTemplate", "simplify it"]).await?;
        lab.create(&pool).await?;
    }

    let drover = lab.drover().start().await?;
    lab.create(&with_template("web", "{{ defaultUserdata }}")).await?;
    lab.settled("web").await?;
    for index in 0..HOSTILE_TEMPLATES.len() {
        lab.explains(&format!("hostile-{index}"), &["InvalidSpec", "userdataTemplate", "simplify it"]).await?;
    }
    shell.expect("drover status", 0, &["nested", "providerSpec.value.deep[0]", "cannot be decoded"]).await?;
    ensure!(drover.log().lines().any(|line| line.contains("cannot decode") && line.contains("kube-system/nested")));
    assert_eq!(lab.aws.instances().len(), 1);
    drover.probe("/healthz").await?;

    shell.expect("truncate -s 100M large.yaml; drover validate -f large.yaml", 1, &["larger than 64 MiB"]).await?;
    shell.expect("drover restore -f - < /dev/zero", 1, &["standard input is larger than 64 MiB"]).await?;
    lab.finish()
}
