//! Files in the repository that are made from the code.

use std::{env, fs};

/// Fails if the file differs from `text`. Under `hack/generate` it rewrites the file instead.
pub fn keep_current(path: &str, text: &str) {
    let stored = fs::read_to_string(path).unwrap_or_default();
    if stored != text && env::var_os("DROVER_GENERATE").is_some() {
        return fs::write(path, text).unwrap();
    }
    let same_lines = stored.lines().zip(text.lines()).take_while(|(old, new)| old == new).count();
    assert!(stored == text, "{path} is stale from line {}; run hack/generate", same_lines + 1);
}
