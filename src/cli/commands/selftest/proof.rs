//! Checks what drover assumes of STS, with the proof of identity that the test pool's node has given.

use anyhow::{Context, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value;

use super::report::Report;
use crate::{
    api::{
        machine::Machine,
        names::{annotation, label},
        object::{Object, typed},
        status::InstanceStatus,
    },
    aws::Ec2,
    commands::json::{items, text},
    kube::admin::Admin,
    plan::{
        certificates::{CertificateRequest, Signer},
        proof::{self, Proof},
    },
};

pub async fn check(admin: &Admin, ec2: &Ec2, report: &mut Report) {
    let name = "STS confirms that it signed as assumed-role/aws:ec2-instance/INSTANCE-ID";
    if let Some(proof) = report.step(name, confirmed_proof(admin)).await {
        report.step("STS refuses that proof for another key", is_refused_for_another_key(ec2, proof)).await;
    }
}

async fn confirmed_proof(admin: &Admin) -> anyhow::Result<Proof> {
    let machines = admin.list(Machine::KIND, "", label::SELFTEST).await?;
    let instance: InstanceStatus = typed(&machines.first().context("the Machine has gone")?["status"]["instance"])
        .map_err(|problem| anyhow::anyhow!("{problem}"))?;
    let role = proof::identity_role(&instance);
    let confirms = |condition: &Value| condition["type"] == "Approved" && text(&condition["message"]).contains(&role);
    let requests = admin.list(CertificateRequest::KIND, "", "").await?;
    let request = requests.iter().find(|request| items(&request["status"]["conditions"]).iter().any(confirms));
    let request = request.context("somebody other than drover approved its certificate; run `drover doctor`")?;
    let document = STANDARD.decode(text(&request["spec"]["request"]))?;
    Proof::read(text(&request["metadata"]["annotations"][annotation::IDENTITY_PROOF]), &document)
        .context("the proof is malformed")
}

async fn is_refused_for_another_key(ec2: &Ec2, proof: Proof) -> anyhow::Result<()> {
    let replayed = Proof { request_hash: proof::hash(b"another request"), ..proof };
    match Signer::of(ec2.signer(&replayed).await) {
        Ok(signer) => ensure!(matches!(signer, Signer::Refused(_)), "STS accepts it, so a proof could be replayed"),
        Err(cause) => bail!("{cause}"),
    }
    Ok(())
}
