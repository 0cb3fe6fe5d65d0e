//! Tests of the real binaries, in one executable so that it is linked only once.

mod access;
mod bad_requests;
mod capacity;
mod determinism;
mod fp8;
mod limits;
mod nodes;
mod overload;
mod parity;
mod planning;
mod prefix_cache;
mod recovery;
mod sglang;
mod shutdown;
mod smollm2;
mod start_up;
mod steering;
mod terminal;
