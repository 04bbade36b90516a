//! `drover aws teardown`

pub mod steps;

use anyhow::bail;

use self::steps::{blocked_by, removals};
use super::{Scope, run_step};
use crate::commands::output::{GOOD, paint, remark};

pub async fn run(scope: &Scope) -> anyhow::Result<()> {
    let (admin, names) = scope.connect().await?;
    let mut found = admin.find_network(&names, None, false).await?;
    admin.find_access(&names, &mut found).await?;
    admin.find_queue(&names, &mut found).await?;
    let steps = removals(&found);
    if steps.is_empty() {
        remark("There is nothing here that bootstrap made for this cluster.");
        return Ok(());
    }
    let refuse_while_used = async || match blocked_by(&names, &found, &admin.dependents(&names, &found).await?) {
        Some(why) => bail!("nothing was removed, because {why}"),
        None => Ok(()),
    };
    refuse_while_used().await?;
    let described: Vec<_> = steps.iter().map(|step| step.describe(&names)).collect();
    if scope.confirm_steps(&described)? {
        // Check again, because the admin may have taken a long time to confirm.
        refuse_while_used().await?;
        for (index, step) in steps.iter().enumerate() {
            run_step(index, &described, admin.remove(&names, step)).await?;
        }
        remark(paint(GOOD, "Everything that bootstrap made is gone."));
    }
    Ok(())
}
