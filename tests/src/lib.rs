//! The harness of the end-to-end tests: checkpoints to serve, real processes, and an HTTP client.
//!
//! `E2E_DEVICE=cuda` runs every test that does not insist on the CPU on two GPUs.
//! `E2E_BINARIES=/some/folder` tests the binaries there instead of building them.

mod binaries;
pub mod client;
pub mod cluster;
pub mod damage;
pub mod fixture;
pub mod process;
pub mod reference;
pub mod transcript;
pub mod weights;
