//! Generates the gRPC code. protox parses the `.proto` files, so a build needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=cluster.proto");
    let files = protox::compile(["cluster.proto"], ["."])?;
    Ok(tonic_prost_build::configure().boxed("Change.kind.admit").compile_fds(files)?)
}
