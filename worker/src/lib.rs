//! What runs on each node: a supervisor, and a process for each rank.
//!
//! Ranks carry out the router's plans. They know nothing of requests or HTTP, decide nothing, and
//! hold nothing that cannot be rebuilt.

mod link;
mod models;
pub mod plan;
mod rank;
mod shard;
mod supervisor;
mod weights;

pub use rank::run_if_rank;
pub use supervisor::Node;
