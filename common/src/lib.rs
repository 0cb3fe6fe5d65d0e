//! What the router and the ranks must agree on. Nothing here knows about HTTP or devices.

pub mod files;
pub mod grammar;
pub mod ids;
pub mod model;
pub mod plan;
pub mod sampling;
pub mod settings;
pub mod split;
pub mod steering;
pub mod telemetry;
mod wire;

/// The version of this build. Processes of different versions do not form a cluster.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
