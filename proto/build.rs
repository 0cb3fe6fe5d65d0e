//! Generates the gRPC code. protox parses the `.proto` files, so a build needs no `protoc`.

use std::path::Path;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=cluster.proto");
    let files = protox::compile(["cluster.proto"], ["."])?;
    tonic_prost_build::configure().boxed("Change.kind.admit").compile_fds(files)?;

    println!("cargo::rerun-if-changed=inference.proto");
    let mut public = protox::Compiler::new(["."])?;
    public.include_source_info(true).open_file("inference.proto")?;
    let descriptors = Path::new(&std::env::var("OUT_DIR")?).join("inference.bin");
    std::fs::write(descriptors, public.encode_file_descriptor_set())?;
    // A request serialises to the body that /generate takes.
    Ok(tonic_prost_build::configure()
        .message_attribute("GenerateRequest", "#[derive(serde::Serialize)]")
        .message_attribute("SamplingParams", "#[derive(serde::Serialize)]")
        .field_attribute("input_ids", r#"#[serde(skip_serializing_if = "Vec::is_empty")]"#)
        .compile_fds(public.file_descriptor_set())?)
}
