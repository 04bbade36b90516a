//! The spec that nodes are launched from, whether it is in a MachineDeployment, a MachineSet or a Machine.

use std::{net::Ipv4Addr, sync::Arc};

use anyhow::Context;

use crate::{
    api::{
        cluster_network::ClusterNetwork,
        config_var::{ReadError, Reference, Referenced, Sensitive},
        deployment::MachineDeployment,
        host::{HostnameType, IpFamily},
        machine::Machine,
        machine_set::{MachineSet, PoolSpec},
        node_spec::NodeSpec,
        object::{Meta, Object, StringMap},
        problem::Problems,
        provider::ProviderSpec,
        reason::Reason,
        status::Cause,
    },
    plan::{
        launch_config::ResolvedLaunchConfig,
        placement::Batch,
        request::{LaunchInputs, LaunchRequest, cloud_provider},
        snapshot::Snapshot,
    },
    userdata::{self, ClusterAccess, MAX_BYTES, NodeDefaults, kubelet_config::InstanceSize, versions},
};

pub const KINDS: &str = "MachineDeployment, MachineSet or Machine";
pub const PLACEHOLDER_TOKEN: &str = "BOOTSTRAP-TOKEN";

/// An m5.large, which stands in for the pool's instance type where EC2 is not asked.
const PLACEHOLDER_SIZE: InstanceSize =
    InstanceSize { cpus: 2, network_interfaces: 3, ipv4_addresses_per_interface: 10 };

#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    Userdata,
    /// The script that prepares an image.
    PrepareScript,
}

pub struct NodeTemplate {
    pub kind: &'static str,
    pub meta: Meta,
    pub spec: Arc<NodeSpec>,
    /// The annotations that its Machines get.
    pub annotations: StringMap,
    pub problems: Problems,
}

pub fn placeholder_cluster() -> ClusterAccess {
    ClusterAccess {
        api_server: "https://api-server.invalid:6443".to_owned(),
        ca_pem: "CLUSTER-CA-CERTIFICATE\n".to_owned(),
        dns: vec![Ipv4Addr::new(192, 0, 2, 10).into()],
        network: ClusterNetwork::default(),
        service_addresses: Vec::new(),
        sts_host: "sts.invalid".to_owned(),
        service_cidr: "192.0.2.0/24".to_owned(),
        ca_created_at: None,
    }
}

/// The request that the controller would send for this offering, with placeholders for the token and the cluster's
/// address. An instance that is launched from it cannot join.
pub fn placeholder_request(
    pool: (&Meta, &NodeSpec, &ProviderSpec),
    config: &ResolvedLaunchConfig,
    batch: &Batch,
    tags: StringMap,
    snapshot: &Snapshot,
    defaults: &NodeDefaults,
) -> Result<LaunchRequest, Cause> {
    let (meta, spec, provider) = pool;
    let kubelet =
        spec.kubelet.as_ref().ok_or_else(|| Cause::new(Reason::InvalidSpec, "versions.kubelet is required"))?;
    let launch_inputs = LaunchInputs {
        expand_template: crate::process::template_process::expand,
        spec,
        provider,
        pool: Some(meta.name()),
        annotations: &meta.annotations,
        defaults,
        cluster: &placeholder_cluster(),
        cloud_provider: cloud_provider(snapshot, kubelet, None),
    };
    launch_inputs.request(config, batch, tags, &Sensitive::new(PLACEHOLDER_TOKEN)).map(|(request, _)| request)
}

impl NodeTemplate {
    pub fn of_deployment(deployment: MachineDeployment) -> Self {
        Self::of_pool(MachineDeployment::KIND.name, deployment.meta, deployment.spec)
    }

    pub fn of_set(set: MachineSet) -> Self {
        Self::of_pool(MachineSet::KIND.name, set.meta, set.spec)
    }

    fn of_pool(kind: &'static str, meta: Meta, pool: PoolSpec) -> Self {
        let mut annotations = meta.annotations.clone();
        annotations.extend(pool.template.annotations);
        Self { kind, meta, spec: pool.template.spec, annotations, problems: pool.problems }
    }

    pub fn of_machine(machine: Machine) -> Self {
        let (annotations, problems) = (machine.meta.annotations.clone(), machine.spec.problems.below("spec"));
        Self { kind: Machine::KIND.name, meta: machine.meta, spec: machine.spec, annotations, problems }
    }

    /// Returns the output, and notes about it for the admin.
    pub fn render(
        &self,
        output: Output,
        look_up: impl Fn(&Reference) -> Option<Result<Sensitive, ReadError>>,
        defaults: &NodeDefaults,
        external: Option<bool>,
    ) -> anyhow::Result<(Sensitive, Vec<String>)> {
        self.problems.clone().or_value(())?;
        let kubelet = self.spec.kubelet.as_ref().context("versions.kubelet is required")?;
        let mut notes = Vec::new();
        let mut referenced = Referenced::new();
        for reference in &self.spec.references {
            let value = look_up(reference).unwrap_or_else(|| {
                notes.push(format!("{reference} is not in the file, so its field is left out"));
                Ok(Sensitive::default())
            });
            referenced.insert(reference.clone(), value);
        }
        let mut provider = if notes.is_empty() {
            self.spec.resolve(&referenced)?
        } else {
            // Another field may depend on one that was left out. That is not an error in the spec.
            self.spec.resolve(&referenced).unwrap_or_else(|problems| {
                notes.push(format!("every referenced field is left out, because: {problems}"));
                self.spec.provider.clone()
            })
        };
        if provider.instance.region.is_empty() {
            provider.instance.region = "REGION".to_owned();
        }

        let defaults =
            &NodeDefaults { joining: defaults.joining.clone().or_assumed_for(provider.system), ..defaults.clone() };
        let external = external.unwrap_or_else(|| !versions::has_in_tree_provider(kubelet));
        let launch_inputs = LaunchInputs {
            expand_template: crate::process::template_process::expand,
            spec: &self.spec,
            provider: &provider,
            pool: Some(self.meta.name()).filter(|_| self.kind != Machine::KIND.name),
            annotations: &self.annotations,
            defaults,
            cluster: &placeholder_cluster(),
            cloud_provider: cloud_provider(&Snapshot::default(), kubelet, Some(external)),
        };
        // In a real launch the hostname type depends on the subnet, which is not known here.
        let hostname_type =
            if provider.ip_family == IpFamily::V6 { HostnameType::ResourceName } else { HostnameType::IpName };
        let (token, is_spot) = (Sensitive::new(PLACEHOLDER_TOKEN), provider.instance.spot.is_some());
        if output == Output::PrepareScript {
            return Ok((
                launch_inputs.render(userdata::prepare_script, hostname_type, PLACEHOLDER_SIZE, is_spot, &token)?,
                notes,
            ));
        }
        let userdata = launch_inputs.render(userdata::render, hostname_type, PLACEHOLDER_SIZE, is_spot, &token)?;
        if provider.system_spec.depends_on_instance_type() || !defaults.joining.installs_software() {
            notes.push(
                "the values for auto are those of an m5.large; a real launch uses the values for its own instance type"
                    .to_owned(),
            );
        }
        notes.extend(provider.system.into_iter().flat_map(|system| userdata::warnings(system, kubelet)));
        if userdata.admission.is_some_and(|admission| !admission.requires_proof) {
            let cost = "so each launch has only one instance, and the node gets no withheld file";
            notes.push(format!(
                "the template does not write drover's setup script, which proves a node's identity, {cost}"
            ));
        }
        if !userdata.withheld_paths.is_empty() {
            let paths = userdata.withheld_paths.join(", ");
            notes.push(format!("these files are withheld until the node has proved its identity: {paths}"));
        }
        notes.push(format!("{} of {MAX_BYTES} bytes", userdata.document.bytes.len()));
        Ok((userdata.document.text, notes))
    }
}
