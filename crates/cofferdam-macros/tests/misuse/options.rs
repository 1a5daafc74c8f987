use cofferdam_macros::sandbox;

#[sandbox(timeuot = "2s")]
fn unknown() {}

#[sandbox(timeout = 2)]
fn unquoted() {}

#[sandbox(timeout = "2 weeks")]
fn unit() {}

#[sandbox(memory = "0")]
fn zero() {}

#[sandbox(persistent, transient)]
fn both() {}

#[sandbox(persistent = false)]
fn valued() {}

#[sandbox(domain = "")]
fn nameless() {}

#[sandbox(instances = 0)]
fn none() {}

#[sandbox(engine = "turbo")]
fn engine() {}

#[sandbox(init = "main")]
fn quoted() {}

#[sandbox(calls = [main])]
fn bare() {}

#[sandbox(presets = ["fonts", "printers"])]
fn preset() {}

#[sandbox(hide = 1)]
fn numbered() {}

fn main() {}
