//! Asks AWS for list prices, and remembers them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::future::join_all;
use parking_lot::Mutex;

use super::{Ec2, api::Reply};
use crate::{
    api::time::{Time, minutes},
    plan::prices::{Hourly, Item, Listing, Prices, Query},
    process::now,
};

/// A cluster without a way to the Price List API must not ask it at every launch.
const RETRY_AFTER: Duration = minutes(5);

#[derive(Default)]
pub(super) struct PriceCache {
    /// Each with the time until which it is used.
    known: Mutex<BTreeMap<Item, (Hourly, Time)>>,
    /// Callers that want the same prices share the calls for them.
    turn: tokio::sync::Mutex<()>,
}

impl Ec2 {
    /// A price that cannot be refreshed keeps its last value.
    pub async fn prices(&self, items: &BTreeSet<Item>) -> Prices {
        let _turn = self.price_cache.turn.lock().await;
        let is_due = |item: &&Item| self.price_cache.known.lock().get(item).is_none_or(|(_, until)| now() >= *until);
        join_all(Query::for_items(items.iter().filter(is_due)).iter().map(|query| self.refresh(query))).await;
        self.known_prices(items)
    }

    /// Those of the prices that have been asked for before.
    pub fn known_prices(&self, items: &BTreeSet<Item>) -> Prices {
        let known = self.price_cache.known.lock();
        Prices(items.iter().filter_map(|item| Some((item.clone(), known.get(item)?.0.clone()))).collect())
    }

    async fn refresh(&self, query: &Query) {
        let answer = self.ask(query).await;
        let mut known = self.price_cache.known.lock();
        for item in &query.items {
            let entry = match &answer {
                Ok(prices) => (prices.of(item), now() + item.lasts()),
                Err(failure) => {
                    let former = known.remove(item).and_then(|(price, _)| price.ok());
                    (former.ok_or_else(|| failure.cause.message.clone()), now() + RETRY_AFTER)
                }
            };
            known.insert(item.clone(), entry);
        }
    }

    async fn ask(&self, query: &Query) -> Reply<Prices> {
        if let Listing::Spot(terms) = query.listing {
            let products = terms.spot_products();
            let page = |token| self.api.describe_spot_prices(&query.names, &products, token);
            return Ok(terms.read_spot_prices(self.pages("DescribeSpotPriceHistory", page).await?));
        }
        let (service, filters) = query.products(&self.region);
        let products = self.pages("GetProducts", |token| self.api.get_products(service, &filters, token)).await?;
        Ok(query.read_products(&products))
    }
}
