//! Lockstep's gRPC services, generated from the `.proto` files in this folder.

/// The link between the router and its workers and ranks.
pub mod cluster {
    tonic::include_proto!("lockstep.cluster.v1");

    /// The metadata key under which a call carries the cluster token.
    pub const TOKEN_KEY: &str = "lockstep-token-bin";

    /// Both ends ping this often. One that is stopped or cut off fails to answer, and counts as gone.
    pub const PING_EVERY: std::time::Duration = std::time::Duration::from_secs(1);

    /// One plan can admit many long prompts, which gRPC's default of 4 MiB would refuse.
    pub const MAX_MESSAGE_BYTES: usize = 1 << 30;
}

/// What clients call.
pub mod inference {
    tonic::include_proto!("lockstep.inference.v1");

    /// The service's own description, which reflection hands out.
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("inference");
}
