//! Records on each set in use when a look-up would find a newer image than the saved one.

use std::{collections::HashMap, sync::Arc, time::Duration};

use super::{Shared, error::Error};
use crate::{
    api::machine_set::MachineSet,
    plan::{
        saved_lookups::{SavedLookup, SavedLookups},
        write,
    },
};

const CHECK_EVERY: Duration = Duration::from_secs(600);

pub async fn watch(shared: Arc<Shared>) {
    loop {
        let in_use = |set: &&Arc<MachineSet>| set.spec.replicas.is_some_and(|replicas| replicas > 0);
        let sets: Vec<_> = shared.cache.read(|snapshot| snapshot.sets.all().filter(in_use).cloned().collect());
        let mut answers = HashMap::new();
        for set in sets {
            if let Err(error) = check(&shared, &set, &mut answers).await {
                tracing::warn!(set = %set.meta.key, %error, "cannot check for a newer image");
            }
        }
        tokio::time::sleep(CHECK_EVERY).await;
    }
}

/// `answers` holds the newer image for each saved look-up, so that sets with the same one share a call.
async fn check(
    shared: &Shared,
    set: &MachineSet,
    answers: &mut HashMap<SavedLookup<String>, Option<String>>,
) -> Result<(), Error> {
    let Some(image) = SavedLookups::of(&set.meta).image else { return Ok(()) };
    if !answers.contains_key(&image) {
        let provider = shared.provider(&set.spec.template.spec).await?;
        let account = shared.account(&provider.account, None).await?;
        answers.insert(image.clone(), account.ec2.image_newer_than(&image, &provider).await?);
    }
    let newer_image = answers.get(&image).cloned().flatten();
    let written = shared.cache.apply_current(|snapshot| {
        let set = snapshot.sets.get(&set.meta.key)?;
        let saved = Some(SavedLookups::of(&set.meta)).filter(|saved| saved.image.as_ref() == Some(&image))?;
        write::edit(set, |set| SavedLookups { newer_image: newer_image.clone(), ..saved }.store(&mut set.meta))
    });
    written.await?;
    Ok(())
}
