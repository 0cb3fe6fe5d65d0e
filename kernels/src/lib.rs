//! The operations that models are written in, and the two devices that carry them out.
//!
//! Nothing here knows about models or gRPC.

mod backend;
mod batch;
pub mod cpu;
pub mod cuda;
mod float;
mod host;
mod loader;
mod shapes;
mod survey;
pub mod twin;

pub use backend::{Backend, Interrupt, Pending, Stage};
pub use batch::{Batch, Part, Pick, Span, Steer};
pub use float::{Dtype, Fp8};
pub use host::{Elements, HostMatrix, SCALE_COLUMNS, SCALE_ROWS};
pub use loader::{Expert, HeadNorms, LatentNorms, Loader};
pub use shapes::{Heads, LatentHeads, Mixture, Setup};
pub use survey::{MatrixShape, Survey};
