//! The table of mounts, with only those that the guest can see. Their options are left out, since
//! those name other paths of the host's.

use std::path::Path;

use rustix::io::Errno;

use super::cpu::read_hosts;
use crate::monitor::files::Files;

/// `/proc/self/mountinfo` if `is_detailed`, and otherwise `/proc/self/mounts`.
pub(super) fn describe(files: &Files, is_detailed: bool) -> Result<Vec<u8>, Errno> {
    let (grants, directory) = (&files.grants, files.hosts_directory());
    let all = read_hosts(&grants.host_root, Path::new("/proc/self/mountinfo"))?;
    let describe = |line: &str| {
        let (mount, system) = line.split_once(" - ")?;
        let [id, parent, device, _, point, options, ..] = Vec::from_iter(mount.split(' '))[..]
        else {
            return None;
        };
        let [kind, source, ..] = Vec::from_iter(system.split(' '))[..] else { return None };
        let path = point.replace("\\040", " ");
        let is_seen =
            grants.granted(path.as_ref()).is_some() || grants.is_passage(path.as_ref(), &directory);
        let access = options.split(',').next().filter(|_| is_seen)?;
        Some(match is_detailed {
            true => {
                format!("{id} {parent} {device} / {point} {options} - {kind} {source} {access}\n")
            }
            false => format!("{source} {point} {kind} {options} 0 0\n"),
        })
    };
    Ok(all.lines().filter_map(describe).collect::<String>().into())
}
