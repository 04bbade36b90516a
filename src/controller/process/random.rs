//! The controller's only source of randomness.

#[cfg(test)]
thread_local! {
    /// The simulation sets a seeded generator, so that a schedule can be repeated.
    pub static SIMULATED: std::cell::RefCell<Option<rand::rngs::StdRng>> = const { std::cell::RefCell::new(None) };
}

/// A uniformly random number below `limit`, from a generator that is fit for secrets.
pub fn below(limit: usize) -> usize {
    #[cfg(test)]
    if let Some(number) = SIMULATED.with_borrow_mut(|rng| Some(rand::RngExt::random_range(rng.as_mut()?, 0..limit))) {
        return number;
    }
    rand::random_range(0..limit)
}

pub fn bytes<const N: usize>() -> [u8; N] {
    std::array::from_fn(|_| below(256) as u8)
}
