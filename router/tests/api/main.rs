//! The routes over real HTTP, in front of an engine that each test plays itself.

mod admission;
mod extras;
mod generate;
mod grpc;
mod model;
mod native;
mod openai;
mod output;
mod reasoning;
mod refusals;
mod server;
mod structure;
mod templates;
mod tools;
