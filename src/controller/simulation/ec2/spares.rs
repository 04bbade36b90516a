//! Instances that stop themselves after their setup, and their start.

use base64::{Engine, engine::general_purpose::STANDARD};

use super::FakeInstance;
use crate::{
    api::{config_var::Sensitive, names::tag},
    aws::{api::Reply, errors::error_response},
    plan::{
        instance::{Instance, State},
        launch::record::Launch,
    },
    process::now,
    simulation::{api_server::Resource, object::KubeObject, world::World},
};

impl FakeInstance {
    pub fn is_spare(&self) -> bool {
        self.described.tag(tag::WARM).is_some()
    }
}

impl World {
    pub(super) fn set_spare_up(&mut self, id: &str, launch: &Launch) {
        self.require(launch.token.is_none(), || format!("spare {id} has a token"));
        let (done, instance) = (now() + self.rng.seconds(20, 60), self.ec2.instances.get_mut(id).unwrap());
        instance.states.push((done, State::Stopped));
        instance.described.state_reason = Some(("Client.InstanceInitiatedShutdown".to_owned(), String::new()));
    }

    pub(super) fn set_userdata(&mut self, account: &str, id: &str, userdata: &Sensitive) -> Reply<()> {
        const ACTION: &str = "ModifyInstanceAttribute";
        let instance = self.visible_instance(ACTION, account, id)?;
        if instance.state() != State::Stopped {
            return Err(error_response(ACTION, 400, "IncorrectInstanceState", "the instance is not stopped"));
        }
        instance.userdata = Some(userdata.clone());
        let is_spare = instance.is_spare();
        self.require(!is_spare, || format!("{id} has a token while it is tagged as a spare"));
        Ok(())
    }

    pub(super) fn start_instances(&mut self, account: &str, ids: &[String]) -> Reply<()> {
        let refuse = |status, code| Err(error_response("StartInstances", status, code, "EC2 refuses the start"));
        let mut stopped = Vec::new();
        for id in ids {
            let instance = self.visible_instance("StartInstances", account, id)?;
            match instance.state() {
                State::Stopped => stopped.push((id, instance.described.zone.clone())),
                State::Pending | State::Running => {}
                _ => return refuse(400, "IncorrectInstanceState"),
            }
        }
        let lacks_capacity = |(_, zone): &(_, String)| self.faults.capacity.get(zone.as_str()) == Some(&0);
        if stopped.iter().any(lacks_capacity) || (self.faults.refuses_starts && !stopped.is_empty()) {
            self.log("start refused", &ids[0]);
            return refuse(500, "InsufficientInstanceCapacity");
        }
        stopped.into_iter().for_each(|(id, _)| self.boot_again(id));
        Ok(())
    }

    /// The launch whose userdata it has tells which Machine it is for.
    fn boot_again(&mut self, id: &str) {
        let records = self.api.all(Resource::Secret).filter_map(|it| STANDARD.decode(it.text("/data/launches")).ok());
        let launches = records.flat_map(|text| serde_json::from_slice::<Vec<Launch>>(&text).unwrap_or_default());
        let instance = &self.ec2.instances[id];
        let found = launches
            .filter(|it| Some(&it.request.userdata) == instance.userdata.as_ref())
            .find_map(|launch| Some((launch.spares.iter().position(|spare| spare.id == id)?, launch)));
        let was_node = instance.as_spare.is_some();
        let (running_at, instance) = (now() + self.rng.seconds(1, 5), self.ec2.instances.get_mut(id).unwrap());
        instance.states.extend([(now(), State::Pending), (running_at, State::Running)]);
        if was_node {
            return;
        }
        instance.as_spare = Some(instance.described.clone());
        (instance.described.launched_at, instance.described.state_reason) = (now(), None);
        let Some((index, launch)) = found else { return };
        instance.machine_uid = launch.machines[index].uid.clone();
        let described =
            Instance { launch_index: index, client_token: launch.client_token.clone(), ..instance.described.clone() };
        self.log("spare started", format_args!("{id} for {}", launch.machines[index].key.name));
        self.audit.secrets.extend(launch.token.as_ref().map(|token| token.secret.expose().to_owned()));
        self.audit.orphans.remove(id);
        self.boot_kubelet(&described, &launch);
        self.check_launch(&launch.machines[index..=index], &[described]);
    }
}
