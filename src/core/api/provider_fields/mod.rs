//! The description of every field in `providerSpec.value`.
//!
//! [`table`] has one entry for each field. The reader (`fields`), the normal form (`normalise`), the CRDs and the
//! reference ([`schema`]) all work from those entries. Only this module can make a [`Field`], and the reader takes
//! nothing else, so no code can read a field that the table lacks.

pub mod schema;
mod table;
#[cfg(test)]
mod tests;
pub mod types;

pub use table::{
    ami_selector, cloud, extra_volume, metadata_options, network, os, requirements, spot, tag_selector, top_level,
};

use self::types::{FieldType, Scalar, Shape};
use super::system::OperatingSystem;

/// The fields of one map in the spec.
pub type Section = &'static [&'static Field];

/// One field. `T` says how its value is read; a [`Section`] lists fields of any type.
pub struct Field<T: ?Sized = dyn FieldType> {
    /// The key as it is documented. A spec may write it in any case.
    pub name: &'static str,
    /// The entry's doc comment, with its placeholders not yet filled in.
    doc: &'static str,
    /// The value that an absent field is launched with, as a spec would write it.
    pub default: Option<&'static str>,
    /// The value that an absent field is compared as.
    pub compared_as: Option<&'static str>,
    /// For a required field, the advice that follows "is required" in the error.
    pub required: Option<&'static str>,
    /// The only operating system that reads the field. The others accept it and ignore it.
    pub only_on: Option<OperatingSystem>,
    pub value_type: T,
}

impl<T> Field<T> {
    const fn new(name: &'static str, value_type: T) -> Self {
        Self { name, doc: "", default: None, compared_as: None, required: None, only_on: None, value_type }
    }

    const fn documented(mut self, doc: &'static str) -> Self {
        self.doc = doc;
        self
    }

    /// Sets both the value that is launched and the one that is compared.
    const fn default(mut self, text: &'static str) -> Self {
        self.default = Some(text);
        self.compared_as(text)
    }

    /// Once released, this value must never change, because pools that write it out would be replaced. To change a
    /// default, keep the former one here, and add the field to `Written`.
    const fn compared_as(mut self, text: &'static str) -> Self {
        self.compared_as = Some(text);
        self
    }

    const fn required(mut self, advice: &'static str) -> Self {
        self.required = Some(advice);
        self
    }

    const fn only_on(mut self, system: OperatingSystem) -> Self {
        self.only_on = Some(system);
        self
    }

    pub fn applies_to(&self, system: OperatingSystem) -> bool {
        self.only_on.is_none_or(|only| only == system)
    }
}

impl<T: Scalar> Field<T> {
    pub fn default_value(&self) -> Option<T::Value> {
        self.value_type.parse(self.default?).ok()?
    }
}

impl Field {
    pub fn shape(&self) -> Shape {
        self.value_type.shape()
    }
}

/// The fields of a section and of all the maps inside it. The fields of a list's items are left out.
pub fn all_outside_lists(section: Section) -> Vec<&'static Field> {
    let mut all = section.to_vec();
    for field in section {
        if let Shape::Object(inner) = field.shape() {
            all.extend(all_outside_lists(inner));
        }
    }
    all
}
