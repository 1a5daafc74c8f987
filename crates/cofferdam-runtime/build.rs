//! Sets one `cfg` for each engine that is both enabled and possible on the target's CPU.

use std::env;

fn main() {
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
