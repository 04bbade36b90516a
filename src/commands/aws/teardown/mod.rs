//! `drover aws teardown`

pub mod steps;

use anyhow::bail;

use self::steps::{objection, removals};
use super::{Place, take};
use crate::commands::output::{GOOD, paint, remark};

pub async fn run(place: &Place) -> anyhow::Result<()> {
    let (admin, names) = place.connect().await?;
    let mut found = admin.survey_network(&names, None, false).await?;
    admin.survey_access(&names, &mut found).await?;
    admin.survey_queue(&names, &mut found).await?;
    let steps = removals(&found);
    if steps.is_empty() {
        remark("There is nothing here that bootstrap made for this cluster.");
        return Ok(());
    }
    let refuse_while_used = async || match objection(&names, &found, &admin.tenants(&names, &found).await?) {
        Some(objection) => bail!("nothing was removed, because {objection}"),
        None => Ok(()),
    };
    refuse_while_used().await?;
    let described: Vec<_> = steps.iter().map(|step| step.describe(&names)).collect();
    if place.agrees_to(&described)? {
        // The question may have stood for a long time.
        refuse_while_used().await?;
        for (index, step) in steps.iter().enumerate() {
            take(index, &described, admin.remove(&names, step)).await?;
        }
        remark(paint(GOOD, "Everything that bootstrap made is gone."));
    }
    Ok(())
}
