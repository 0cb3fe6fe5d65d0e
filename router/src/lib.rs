//! The router takes requests, decides every step, and streams the answers. It knows no tensors.

pub mod api;
pub mod cluster;
pub mod engine;
pub mod handle;
pub mod request;
pub mod scheduler;
pub mod text;
mod throughput;
