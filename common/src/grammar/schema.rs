//! Bounds the work that a JSON schema makes for llguidance, where its own limits do not.
//!
//! Merging two schemas copies what they refer to, so a few lines can double it again and again. An
//! object costs the square of its properties, and of its patterns for their names.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

/// These count with every reference written out, except those that recur.
const MAX_COUNTS: [(usize, &str); 3] =
    [(1 << 18, "values"), (10_000, "properties"), (128, "patternProperties")];
const MAX_DEPTH: usize = 256;

const MAX_OWN_PROPERTIES: usize = 1024;

pub fn check(schema: &Value) -> Result<()> {
    ensure!(schema.is_object(), "expected a JSON schema, which is an object");
    Walk { root: schema, targets: HashMap::new() }.extent(schema, 0).map(drop)
}

struct Walk<'a> {
    root: &'a Value,
    /// A target that is still being walked has the default extent.
    targets: HashMap<&'a str, Extent>,
}

#[derive(Clone, Copy, Default)]
struct Extent {
    counts: [usize; MAX_COUNTS.len()],
    depth: usize,
    refers: bool,
}

impl Extent {
    fn add(&mut self, other: Self) -> Result<()> {
        for ((count, more), (most, unit)) in
            self.counts.iter_mut().zip(other.counts).zip(MAX_COUNTS)
        {
            *count += more;
            ensure!(*count <= most, "the schema unfolds to over {most} {unit}");
        }
        self.depth = self.depth.max(other.depth);
        self.refers |= other.refers;
        Ok(())
    }
}

impl<'a> Walk<'a> {
    fn extent(&mut self, value: &'a Value, level: usize) -> Result<Extent> {
        let reference = value["$ref"].as_str();
        let keys = |name| value[name].as_object().map_or(0, Map::len);
        let properties = keys("properties").max(value["required"].as_array().map_or(0, Vec::len));
        ensure!(
            properties <= MAX_OWN_PROPERTIES,
            "an object has over {MAX_OWN_PROPERTIES} properties"
        );
        let counts = [1, properties, keys("patternProperties")];
        let mut extent = Extent { counts, depth: 0, refers: reference.is_some() };
        if let Some(reference) = reference {
            extent.add(self.follow(reference, level + 1)?)?;
        }
        let fields = value.as_object().into_iter().flat_map(Map::values);
        for child in fields.chain(value.as_array().into_iter().flatten()) {
            extent.add(self.extent(child, level + 1)?)?;
        }
        // It would make the references inside it mean something else.
        let has_id = value["$id"].is_string() || value["id"].is_string();
        ensure!(
            !(extent.refers && has_id) || std::ptr::eq(value, self.root),
            "$ref is not supported inside a subschema that has an $id"
        );
        check_depth(level + extent.depth)?;
        Ok(Extent { depth: extent.depth + 1, ..extent })
    }

    fn follow(&mut self, reference: &'a str, level: usize) -> Result<Extent> {
        check_depth(level)?;
        if let Some(&known) = self.targets.get(reference) {
            return Ok(known);
        }
        let pointer = reference.strip_prefix('#').map(percent_decode_str);
        let target = pointer.and_then(|pointer| self.root.pointer(&pointer.decode_utf8_lossy()));
        let target = target.with_context(|| {
            format!("$ref {reference:?} does not point into this schema, as \"#/$defs/name\" would")
        })?;
        self.targets.insert(reference, Extent::default());
        let extent = self.extent(target, level)?;
        self.targets.insert(reference, extent);
        Ok(extent)
    }
}

fn check_depth(depth: usize) -> Result<()> {
    ensure!(depth < MAX_DEPTH, "the schema unfolds to over {MAX_DEPTH} levels");
    Ok(())
}
