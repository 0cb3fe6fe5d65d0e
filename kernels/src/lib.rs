//! The operations that models are written in, and the two devices that carry them out.
//!
//! Nothing here knows about models or gRPC.

mod backend;
mod batch;
pub mod cpu;
pub mod cuda;
mod host;
pub mod twin;

pub use backend::{Backend, HeadNorms, Heads, Pending, Setup, Stage};
pub use batch::{Batch, Pick, Span};
pub use host::{Dtype, HostMatrix};
