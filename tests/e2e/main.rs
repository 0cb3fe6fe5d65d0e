//! Tests of the real binaries, in one executable so that it is linked only once.

mod bad_requests;
mod determinism;
mod limits;
mod nodes;
mod parity;
mod prefix_cache;
mod smollm2;
mod start_up;
