//! How the controller is set up, as far as its Deployment shows.

use anyhow::anyhow;

use crate::{
    api::{
        config_var::Sensitive,
        instance_spec::{AccountSpec, Identity},
        names,
    },
    aws::Ec2,
    commands::controller_deployment::{ControllerDeployment, Sources},
    kube::{
        admin::Admin,
        http::Http,
        references::{Reader, References},
    },
};

/// It is empty if the controller runs in some other way, or if the admin may not read its Deployment.
#[derive(Default)]
pub struct Installation {
    pub deployment: Option<ControllerDeployment>,
    /// Why not all of its pods are ready.
    pub why_not_ready: Option<String>,
    sources: Sources,
}

impl Installation {
    pub async fn find(http: &Http) -> Self {
        let admin = Admin(http.clone());
        let Some(deployment) = admin.controllers().await.ok().and_then(|it| it.drover) else { return Self::default() };
        let mut sources = Sources::new();
        for (kind, key) in deployment.sources() {
            sources.extend(admin.entries(kind, &key).await.ok().flatten().map(|entries| ((kind, key), entries)));
        }
        let why_not_ready = deployment.why_not_ready(&admin.pods_of(&deployment).await.unwrap_or_default());
        Self { why_not_ready, sources, deployment: Some(deployment) }
    }

    pub fn service_account(&self) -> &str {
        self.deployment.as_ref().and_then(ControllerDeployment::service_account).unwrap_or(names::DEPLOYMENT)
    }

    /// The value of one of `drover run`'s flags, such as `cluster-id`.
    pub fn flag(&self, name: &str) -> Option<String> {
        self.deployment.as_ref()?.flag(name).filter(|value| !value.is_empty())
    }

    /// It is empty if drover watches every namespace.
    pub fn watched_namespaces(&self) -> Vec<String> {
        self.deployment.as_ref().map(ControllerDeployment::watched_namespaces).unwrap_or_default()
    }

    /// `None` if leader election is off.
    pub fn lease_namespace(&self) -> Option<String> {
        self.deployment.as_ref().unwrap_or(&ControllerDeployment::default()).lease_namespace()
    }

    /// An environment variable that the Deployment sets, in place or by a reference.
    pub fn variable(&self, name: &str) -> Option<Sensitive> {
        self.deployment.as_ref()?.variable(name, &self.sources)
    }

    /// Uses the spec's credentials, else those in drover's Deployment, else the admin's own.
    pub async fn connect_to_ec2(&self, http: &Http, account: &AccountSpec) -> anyhow::Result<Ec2> {
        let referenced = References::new(Reader::User).read(http, account.references().cloned().collect()).await?;
        let mut identity = account.resolve(&referenced).map_err(|problem| anyhow!("{problem}"))?;
        self.fill_in_credentials(&mut identity);
        Ok(Ec2::connect(&identity).await)
    }

    pub fn fill_in_credentials(&self, identity: &mut Identity) {
        if let Some(deployment) = &self.deployment {
            deployment.fill_in_credentials(identity, &self.sources);
        }
    }
}
