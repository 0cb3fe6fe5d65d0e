//! The routes over real HTTP, in front of an engine that each test plays itself.

mod admission;
mod generate;
mod model;
mod openai;
mod output;
mod refusals;
mod server;
mod templates;
