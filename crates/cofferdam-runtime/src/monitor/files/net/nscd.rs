//! Look-ups of the host's own user and groups.
//!
//! The C library asks the name service cache daemon before it reads any file, so the monitor acts
//! as that daemon. About any other user it says nothing, and the library goes on to the files.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;

use nix::unistd::{Gid, Group, User, getegid, geteuid, getgid, getgrouplist, getgroups, getuid};

pub const SOCKET: &str = "/var/run/nscd/socket";

/// The longest request that the daemon reads.
pub const MAX_REQUEST: usize = 12 + 1024;

const VERSION: i32 = 2;
const FOUND: i32 = 1;

// The kinds of request.
const USER_BY_NAME: i32 = 0;
const USER_BY_ID: i32 = 1;
const GROUP_BY_NAME: i32 = 2;
const GROUP_BY_ID: i32 = 3;
const GROUPS_OF_USER: i32 = 15;

/// Returns nothing if it cannot tell. No key from a guest reaches the host's own name service.
pub fn answer(request: &[u8]) -> Vec<u8> {
    let answer = || {
        let (header, key) = request.split_first_chunk::<12>()?;
        let [VERSION, kind, _] = bytemuck::cast::<_, [i32; 3]>(*header) else { return None };
        let key = str::from_utf8(key.strip_suffix(b"\0")?).ok()?;
        let user = |is_it: &dyn Fn(&User) -> bool| own_users().find(is_it);
        let groups = || own_groups().filter_map(|id| Group::from_gid(id).ok()?);
        match kind {
            USER_BY_NAME => user(&|user| user.name == key).map(user_reply),
            USER_BY_ID => user(&|user| user.uid.to_string() == key).map(user_reply),
            GROUP_BY_NAME => groups().find(|group| group.name == key).map(group_reply),
            GROUP_BY_ID => groups().find(|group| group.gid.to_string() == key).map(group_reply),
            GROUPS_OF_USER => memberships(&user(&|user| user.name == key)?),
            _ => None,
        }
    };
    answer().unwrap_or_default()
}

pub fn own_users() -> impl Iterator<Item = User> {
    [geteuid(), getuid()].into_iter().filter_map(|id| User::from_uid(id).ok()?)
}

fn own_groups() -> impl Iterator<Item = Gid> {
    [getegid(), getgid()].into_iter().chain(getgroups().unwrap_or_default())
}

fn user_reply(user: User) -> Vec<u8> {
    let [home, shell] = [&user.dir, &user.shell].map(|path| path.as_os_str().as_bytes());
    let texts = [user.name.as_bytes(), b"x", user.gecos.as_bytes(), home, shell];
    let [name, password, gecos, home, shell] = texts.map(length);
    let (id, group) = (user.uid.as_raw() as i32, user.gid.as_raw() as i32);
    reply(&[name, password, id, group, gecos, home, shell], &texts)
}

fn group_reply(group: Group) -> Vec<u8> {
    let members = || group.mem.iter().map(String::as_bytes);
    let own = [group.name.as_bytes(), b"x"];
    let header =
        [length(own[0]), length(own[1]), group.gid.as_raw() as i32, group.mem.len() as i32];
    let numbers = Vec::from_iter(header.into_iter().chain(members().map(length)));
    reply(&numbers, &Vec::from_iter(own.into_iter().chain(members())))
}

fn memberships(user: &User) -> Option<Vec<u8>> {
    let groups = getgrouplist(&CString::new(&*user.name).ok()?, user.gid).ok()?;
    let ids = groups.iter().map(|id| id.as_raw() as i32);
    Some(reply(&Vec::from_iter([groups.len() as i32].into_iter().chain(ids)), &[]))
}

/// The length of a string with its NUL.
fn length(text: &[u8]) -> i32 {
    text.len() as i32 + 1
}

fn reply(numbers: &[i32], texts: &[&[u8]]) -> Vec<u8> {
    let numbers = [VERSION, FOUND].iter().chain(numbers).flat_map(|number| number.to_ne_bytes());
    numbers.chain(texts.iter().flat_map(|text| text.iter().chain(&[0])).copied()).collect()
}
