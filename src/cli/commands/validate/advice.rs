//! Advice on the defaults that are not what a production pool wants.

use crate::{
    api::{
        deployment::MachineDeployment,
        names::annotation,
        object::Object,
        problem::{Problems, annotation_field},
    },
    commands::node_template::NodeTemplate,
};

/// Writing the annotation out ends the advice, whatever the value.
pub fn on_defaults(template: &NodeTemplate, advice: &mut Problems) {
    if template.kind == MachineDeployment::KIND.name && template.meta.annotation(annotation::HEALTH_GATE).is_none() {
        let message = "is not set, so a rollout goes on when pods fail on the new nodes, unless drover runs with \
                       --health-gate; set it to 10m";
        advice.add(annotation_field(annotation::HEALTH_GATE), message);
    }
}
