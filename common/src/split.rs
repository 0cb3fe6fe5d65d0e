//! Dividing whole things as evenly as they allow.

use std::ops::Range;

/// The `part`th of `parts` consecutive shares of `0..count`. The first ones take the remainder.
pub fn share(count: usize, parts: usize, part: usize) -> Range<usize> {
    let edge = |part: usize| part * (count / parts) + part.min(count % parts);
    edge(part)..edge(part + 1)
}
