//! Images, domains and Regions, through the public API, against guests that gcc has built.

mod budget;
mod callbacks;
mod checkpoints;
mod children;
mod convention;
mod counters;
mod data;
mod deaths;
mod dynamic;
mod events;
mod execute_only;
mod following;
mod grants;
mod hoarding;
mod isolation;
mod large;
mod limits;
mod lives;
mod loading;
mod model;
mod nesting;
mod own;
#[cfg(target_arch = "x86_64")]
mod parallel;
#[cfg(target_arch = "x86_64")]
mod patching;
mod region_blocks;
mod regions;
#[cfg(target_arch = "x86_64")]
mod registers;
mod reports;
#[cfg(target_arch = "x86_64")]
mod returns;
mod runtimes;
mod sources;
mod support;
mod transactions;
#[cfg(target_arch = "x86_64")]
mod translations;
