//! Which RDNA targets to build for.

use std::fs;

use super::variants::TARGETS;
use crate::build::{Result, setting};

/// One of each generation.
const DEFAULTS: [&str; 3] = ["gfx1100", "gfx1151", "gfx1201"];

/// Where the Linux kernel driver lists its GPUs.
const TOPOLOGY: &str = "/sys/class/kfd/kfd/topology/nodes";

pub fn chosen() -> Result<Vec<&'static str>> {
    let names: Vec<String> = match setting("WAVEATTN_TARGETS").as_deref() {
        Some("all") => return Ok(TARGETS.to_vec()),
        Some(list) => {
            let names = list.split([',', ';', ' ']).filter(|name| !name.is_empty());
            names.map(String::from).collect()
        }
        None => DEFAULTS
            .map(String::from)
            .into_iter()
            .chain(local_gpus())
            .collect(),
    };
    let unknown = names.iter().find(|name| !TARGETS.contains(&name.as_str()));
    if unknown.is_some() || names.is_empty() {
        return Err(format!(
            "WAVEATTN_TARGETS names {:?}, but must be `all` or a list of {}",
            unknown.map_or("", String::as_str),
            TARGETS.join(", ")
        ));
    }
    Ok(TARGETS
        .into_iter()
        .filter(|target| names.iter().any(|name| name == target))
        .collect())
}

/// The supported GPUs of this machine. The driver writes gfx1151 as version 110501.
fn local_gpus() -> impl Iterator<Item = String> {
    let nodes = fs::read_dir(TOPOLOGY).into_iter().flatten().flatten();
    nodes.filter_map(|node| {
        let properties = fs::read_to_string(node.path().join("properties")).ok()?;
        let line = properties
            .lines()
            .find_map(|line| line.strip_prefix("gfx_target_version "))?;
        let version: u32 = line.trim().parse().ok()?;
        let name = format!(
            "gfx{}{:x}{:x}",
            version / 10_000,
            version / 100 % 100,
            version % 100
        );
        TARGETS.contains(&name.as_str()).then_some(name)
    })
}
