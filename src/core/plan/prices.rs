//! AWS's list prices: what to ask its APIs for, and how to read their answers.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::Duration,
};

use serde::Deserialize;

use crate::api::{
    instance_spec::Tenancy,
    provider::ProviderSpec,
    system::OperatingSystem,
    time::{Time, minutes},
};

/// AWS's own figure for a month.
pub const HOURS_A_MONTH: f64 = 730.0;
/// A filter's value may have 1,024 characters.
const TYPES_PER_QUERY: usize = 40;

/// US dollars an hour, or why that is unknown.
pub type Hourly = Result<f64, String>;

/// What decides an instance's price besides its type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Terms {
    is_rhel: bool,
    is_dedicated: bool,
}

impl Terms {
    pub fn of(provider: &ProviderSpec) -> Self {
        let is_dedicated = provider.instance.placement.tenancy == Some(Tenancy::Dedicated);
        Self { is_rhel: provider.system == Some(OperatingSystem::Rhel), is_dedicated }
    }

    /// `spot_zone` is `None` for an on-demand instance.
    pub fn instance(self, instance_type: &str, spot_zone: Option<&str>) -> Item {
        // AWS lists bare metal under dedicated tenancy.
        let terms = Self { is_dedicated: self.is_dedicated || instance_type.contains(".metal"), ..self };
        match spot_zone {
            Some(zone) => Item::Spot(instance_type.to_owned(), zone.to_owned(), terms),
            None => Item::OnDemand(instance_type.to_owned(), terms),
        }
    }
}

/// One unit of something that has a price. The first field is the type of the instance or the volume.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Item {
    OnDemand(String, Terms),
    /// With its zone.
    Spot(String, String, Terms),
    /// A GiB.
    Storage(String),
    /// An operation a second, with its tier from 1.
    Iops(String, u8),
    /// A MiB a second.
    Throughput(String),
    PublicAddress,
}

impl Item {
    /// How long its price is used before it is asked for again.
    pub fn lasts(&self) -> Duration {
        minutes(if matches!(self, Self::Spot(..)) { 60 } else { 12 * 60 })
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OnDemand(name, _) => write!(f, "{name} on demand"),
            Self::Spot(name, zone, _) => write!(f, "spot {name} in {zone}"),
            Self::Storage(kind) => write!(f, "{kind} storage"),
            Self::Iops(kind, _) => write!(f, "the IOPS of {kind}"),
            Self::Throughput(kind) => write!(f, "the throughput of {kind}"),
            Self::PublicAddress => f.write_str("a public IPv4 address"),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Prices(pub BTreeMap<Item, Hourly>);

impl Prices {
    pub fn of(&self, item: &Item) -> Hourly {
        self.0.get(item).cloned().unwrap_or_else(|| Err(format!("AWS lists no price in US dollars for {item}")))
    }
}

/// One listing of the Price List API, or of EC2's spot prices.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Listing {
    OnDemand(Terms),
    Spot(Terms),
    Volumes,
    PublicAddress,
}

pub struct Query {
    pub listing: Listing,
    /// The types of the instances or volumes.
    pub names: Vec<String>,
    /// What its answer should have.
    pub items: Vec<Item>,
}

pub enum Match {
    Term(String),
    AnyOf(Vec<String>),
    Contains(&'static str),
}

pub struct SpotPrice {
    pub instance_type: String,
    pub zone: String,
    pub dollars: String,
    pub since: Time,
}

impl Query {
    pub fn for_items<'a>(items: impl Iterator<Item = &'a Item>) -> Vec<Self> {
        let mut listings = BTreeMap::<_, BTreeMap<&str, Vec<_>>>::new();
        for item in items {
            let (listing, name) = match item {
                Item::OnDemand(name, terms) => (Listing::OnDemand(*terms), name.as_str()),
                Item::Spot(name, _, terms) => (Listing::Spot(*terms), name.as_str()),
                Item::Storage(kind) | Item::Iops(kind, _) | Item::Throughput(kind) => (Listing::Volumes, kind.as_str()),
                Item::PublicAddress => (Listing::PublicAddress, ""),
            };
            listings.entry(listing).or_default().entry(name).or_default().push(item.clone());
        }
        let mut queries = Vec::new();
        for (listing, by_name) in listings {
            for chunk in Vec::from_iter(by_name).chunks(TYPES_PER_QUERY) {
                let names = chunk.iter().map(|(name, _)| (*name).to_owned()).collect();
                let items = chunk.iter().flat_map(|(_, items)| items.clone()).collect();
                queries.push(Self { listing: listing.clone(), names, items });
            }
        }
        queries
    }

    /// The service and the filters for GetProducts.
    pub fn products(&self, region: &str) -> (&'static str, Vec<(&'static str, Match)>) {
        let term = |field, value: &str| (field, Match::Term(value.to_owned()));
        let (region, names) = (term("regionCode", region), Match::AnyOf(self.names.clone()));
        match self.listing {
            Listing::PublicAddress => ("AmazonVPC", vec![region, ("usagetype", Match::Contains(ADDRESS_IN_USE))]),
            Listing::Volumes => ("AmazonEC2", vec![region, ("volumeApiName", names)]),
            Listing::OnDemand(terms) | Listing::Spot(terms) => {
                let filters = vec![
                    region,
                    ("instanceType", names),
                    term("operatingSystem", if terms.is_rhel { "RHEL" } else { "Linux" }),
                    term("tenancy", if terms.is_dedicated { "Dedicated" } else { "Shared" }),
                    term("preInstalledSw", "NA"),
                    term("capacitystatus", "Used"),
                    term("marketoption", "OnDemand"),
                ];
                ("AmazonEC2", filters)
            }
        }
    }

    /// Each product is a JSON text. One that cannot be read gives no price.
    pub fn read_products(&self, products: &[String]) -> Prices {
        let products = products.iter().filter_map(|text| serde_json::from_str::<Product>(text).ok());
        let read = |Product { product, terms }| {
            let dimensions = terms.on_demand.into_values().flat_map(|term| term.price_dimensions.into_values());
            let mut priced = dimensions.filter_map(|it| Some((dollars(it.price_per_unit.get("USD")?)?, it.unit)));
            let (price, unit) = priced.next()?;
            let (item, per_hour) = self.item_of(&product.attributes, &unit.to_lowercase())?;
            Some((item, Ok(price * per_hour)))
        };
        Prices(products.filter_map(read).collect())
    }

    /// Also returns the factor from the listed unit to that of the item.
    fn item_of(&self, attributes: &BTreeMap<String, String>, unit: &str) -> Option<(Item, f64)> {
        let (kind, monthly) = (|| attributes.get("volumeApiName").cloned(), 1.0 / HOURS_A_MONTH);
        let tier = || attributes.get("group")?.strip_prefix("EBS IOPS Tier ")?.parse().ok();
        Some(match (&self.listing, unit) {
            (Listing::OnDemand(terms), "hrs") => (Item::OnDemand(attributes.get("instanceType")?.clone(), *terms), 1.0),
            (Listing::PublicAddress, "hrs") if attributes.get("usagetype")?.ends_with(ADDRESS_IN_USE) => {
                (Item::PublicAddress, 1.0)
            }
            (Listing::Volumes, "gb-mo" | "gb-month") => (Item::Storage(kind()?), monthly),
            (Listing::Volumes, "iops-mo") => (Item::Iops(kind()?, tier().unwrap_or(1)), monthly),
            (Listing::Volumes, "gibps-mo") => (Item::Throughput(kind()?), monthly / 1024.0),
            _ => return None,
        })
    }
}

impl Terms {
    /// The descriptions under which EC2 lists the spot prices.
    pub fn spot_products(self) -> [String; 2] {
        let system = if self.is_rhel { "Red Hat Enterprise Linux" } else { "Linux/UNIX" };
        [system.to_owned(), format!("{system} (Amazon VPC)")]
    }

    pub fn read_spot_prices(self, mut history: Vec<SpotPrice>) -> Prices {
        history.sort_by_key(|row| row.since);
        let read = |row: SpotPrice| Some((Item::Spot(row.instance_type, row.zone, self), Ok(dollars(&row.dollars)?)));
        Prices(history.into_iter().filter_map(read).collect())
    }

    /// The prices by which a pool chooses among these types.
    pub fn to_choose_among(self, types: &[String], spot_zones: &BTreeSet<&String>) -> BTreeSet<Item> {
        let zones = || spot_zones.iter().map(|zone| Some(zone.as_str())).chain([None]);
        types.iter().flat_map(|name| zones().map(|zone| self.instance(name, zone))).collect()
    }
}

const ADDRESS_IN_USE: &str = "PublicIPv4:InUseAddress";

/// AWS lists zero for what is billed in another way.
fn dollars(text: &str) -> Option<f64> {
    text.parse().ok().filter(|price: &f64| price.is_finite() && *price > 0.0)
}

#[derive(Deserialize)]
struct Product {
    product: Description,
    terms: ProductTerms,
}

#[derive(Deserialize)]
struct Description {
    attributes: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct ProductTerms {
    #[serde(rename = "OnDemand")]
    on_demand: BTreeMap<String, Term>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Term {
    price_dimensions: BTreeMap<String, Dimension>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Dimension {
    unit: String,
    price_per_unit: BTreeMap<String, String>,
}
