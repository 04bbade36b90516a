//! The reconciler that fills in a MachineDeployment's scale-from-zero annotations.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use super::{Shared, error::Error, queue::Outcome};
use crate::{
    api::{
        deployment::MachineDeployment,
        node_spec::NodeSpec,
        object::Key,
        status::Cause,
        time::{Time, minutes},
    },
    plan::{
        Event, RequeueAt,
        capacity::{self, Shape},
    },
    process::now,
};

/// The spec that was looked up, with its shape or else the time at which to try again.
type Answer = (Arc<NodeSpec>, Result<Shape, Time>);

/// The look-ups by deployment, so that EC2 is asked once for each template.
#[derive(Default)]
pub struct Shapes(Mutex<HashMap<Key, Answer>>);

pub async fn reconcile(shared: &Shared, key: &Key) -> Outcome {
    let known = shared.shapes.0.lock().remove(key);
    let Some(deployment) = shared.cache.get::<MachineDeployment>(key).filter(|it| capacity::is_wanted(it)) else {
        return Ok(RequeueAt::default());
    };
    let spec = &deployment.spec.template.spec;
    let shape = match known.filter(|(asked, shape)| asked == spec && !shape.as_ref().is_err_and(|at| *at <= now())) {
        Some((_, shape)) => shape,
        None => match look_up(shared, spec).await {
            Ok(shape) => Ok(shape),
            Err(Error::Api(error)) => return Err(error),
            Err(Error::Blocked(cause)) => {
                let message = format!("the autoscaler cannot scale this pool from zero yet: {cause}");
                shared.events.record(&*deployment, [Event::Warning(Cause::new(cause.reason, message))]);
                Err(now() + minutes(1))
            }
        },
    };
    shared.shapes.0.lock().insert(key.clone(), (Arc::clone(spec), shape.clone()));
    let write = shape.as_ref().ok().and_then(|shape| capacity::fill(&deployment, shape, &Default::default()));
    shared.cache.apply_all(Vec::from_iter(write)).await?;
    Ok(RequeueAt(shape.err()))
}

async fn look_up(shared: &Shared, spec: &NodeSpec) -> Result<Shape, Error> {
    let provider = shared.provider(spec).await?;
    let account = shared.account(&spec.provider.account, None).await?;
    Ok(account.ec2.shape(&provider.instance).await?)
}
