//! What goes wrong outside the controller's process, and its end.

use crate::{
    api::{
        machine::Machine,
        node::Node,
        time::{Time, seconds},
    },
    ec2::ZONES,
    plan::{failure::Class, instance::State},
    world::World,
};

impl World {
    pub fn disturb(&mut self) {
        let now = self.now;
        let until = now + seconds(self.dice.up_to(200));
        match self.dice.below(12) {
            0 => {
                self.ec2.lag = self.dice.one_of(&[0, 20, 300]);
                self.log("EC2 reads lag", self.ec2.lag);
            }
            1 => {
                let class = self.dice.one_of(&[Class::Throttled, Class::NotSent, Class::Unknown, Class::Auth]);
                self.ec2.outage = Some((until, class));
                self.log("EC2 fails", format!("with {class:?} for {}s", until.0 - now.0));
            }
            2 | 3 => {
                let (zone, left) = (self.dice.one_of(&ZONES), self.dice.below(3));
                if self.ec2.capacity.remove(zone).is_none() {
                    self.ec2.capacity.insert(zone.to_owned(), left);
                }
                self.log("capacity changes", format!("{:?}", self.ec2.capacity));
            }
            4 => {
                self.api_away_until = until;
                self.log("API server away", format!("for {}s", until.0 - now.0));
            }
            5 => {
                self.loss = self.dice.one_of(&[0, 2, 10]);
                self.log("messages are lost", format!("{}%", self.loss));
            }
            fault => {
                if let Some(id) = self.dice.pick(self.nodes.0.keys()).cloned() {
                    self.disturb_instance(&id, fault);
                }
            }
        }
    }

    fn disturb_instance(&mut self, id: &str, fault: usize) {
        let (Some(life), Some(kubelet)) = (self.ec2.lives.get_mut(id), self.nodes.0.get_mut(id)) else { return };
        let what = match fault {
            6 | 7 if life.instance.is_spot => {
                life.enter(State::Stopped, self.now);
                "spot instance stopped"
            }
            6 | 7 => {
                life.enter(State::ShuttingDown, self.now);
                "instance killed"
            }
            8 | 9 => {
                kubelet.is_sick = !kubelet.is_sick;
                "kubelet's health flips"
            }
            10 => {
                kubelet.is_guarded = !kubelet.is_guarded;
                "budget flips"
            }
            _ => {
                let key = self.cluster.objects.nodes_with_instance(id).next().map(|node| node.meta.key.clone());
                self.cluster
                    .edit(&key.unwrap_or_default(), self.now, |node: &mut Node| node.has_attached_volumes = true);
                "volume attached"
            }
        };
        self.log(what, id);
    }

    /// Ends every fault, and does for lone Machines what only an admin can.
    pub fn calm_down(&mut self) {
        self.log("faults end", "");
        (self.loss, self.api_away_until, self.ec2.lag, self.ec2.outage) = (0, Time::default(), 0, None);
        self.ec2.capacity.clear();
        for kubelet in self.nodes.0.values_mut() {
            (kubelet.is_sick, kubelet.is_guarded) = (false, false);
        }
        let with_volumes = self.cluster.objects.nodes.all().filter(|node| node.has_attached_volumes);
        for key in with_volumes.map(|node| node.meta.key.clone()).collect::<Vec<_>>() {
            self.cluster.edit(&key, self.now, |node: &mut Node| node.has_attached_volumes = false);
        }
        let lone = self.cluster.objects.machines.all().find(|machine| machine.set_key().is_none()).cloned();
        if let Some(machine) = lone {
            self.cluster.delete::<Machine>(&machine.meta.key, self.now);
            self.ledger.excuse(&machine);
        }
    }
}
