//! Identifiers, each with a type of its own so that they cannot be mixed up.

/// An index into the model's vocabulary.
pub type Token = u32;

/// Tokens in a KV page: one AVX-512 vector of scores, and one tensor-core step along the keys.
pub const PAGE_TOKENS: usize = 16;

/// A page of an attention group's KV pool. It names the same tokens in every layer and on every
/// rank of the group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PageId(pub u32);

/// A running sequence's seat on the ranks.
///
/// Seats are reused while steps are in flight. The generation tells a late result for the
/// previous occupant from one for the present occupant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot {
    pub index: u32,
    pub generation: u32,
}

impl Slot {
    /// The attention group that holds its KV, when there are `groups` of them.
    pub fn group(self, groups: usize) -> usize {
        self.index as usize % groups
    }
}

/// One life of the group of ranks. Slots, pages and steps mean nothing outside their epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Epoch(pub u32);

/// Names a step. Numbers count up from zero within an epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StepId {
    pub epoch: Epoch,
    pub number: u64,
}
