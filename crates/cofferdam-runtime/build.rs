//! Sets one `cfg` for each engine that is both enabled and possible on the target's CPU, and writes
//! the translate engine's gate for lanes.

use std::path::Path;
use std::{env, fs};

/// The same routines under other names, which find their context through `fs`.
fn write_gate_for_lanes() {
    const GATE: &str = "src/engine/translate/sys/gate.s";
    println!("cargo::rerun-if-changed={GATE}");
    let gate = fs::read_to_string(GATE).expect("the gate is in the package");
    let gate = gate.replace("gs:[{base}", "fs:[{base}");
    let gate = gate.replace("cofferdam_", "cofferdam_lane_").replace(".L", ".Llane_");
    let directory = env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR");
    fs::write(Path::new(&directory).join("lane_gate.s"), gate).expect("OUT_DIR is writable");
}

fn main() {
    write_gate_for_lanes();
    println!("cargo::rerun-if-changed=build.rs");
    let is_x86_64 = env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|arch| arch == "x86_64");
    for (engine, is_possible) in [("translate", is_x86_64), ("keys", is_x86_64), ("process", true)]
    {
        println!("cargo::rustc-check-cfg=cfg({engine})");
        if is_possible && env::var_os(format!("CARGO_FEATURE_{}", engine.to_uppercase())).is_some()
        {
            println!("cargo::rustc-cfg={engine}");
        }
    }
}
