//! A domain's processes.
//!
//! One process is *current*: its parts are in the monitor's [`Process`](super::process::Process),
//! where every system call finds them. The others wait here for their turns. Between calls, and
//! during callbacks, the current one is the *first*, which the host started. So the fast path and
//! the rollback need to know of no other.
//!
//! | File | Job |
//! |---|---|
//! | `fork`, `exit` | a child's start and its end |
//! | `turns` | changing the current process |
//! | `spaces` | the address spaces, and the machines that hold them |
//! | `programs` | translations that outlast the process that made them |
//! | `wait`, `kill`, `groups`, `handles` | the system calls by which processes deal with each other |

mod exit;
mod fork;
pub(super) mod groups;
pub(super) mod handles;
pub(super) mod kill;
mod programs;
mod spaces;
mod turns;
pub(super) mod wait;

use std::collections::VecDeque;

pub(super) use self::fork::Fork;
pub(super) use self::programs::Programs;
pub(super) use self::spaces::{SpaceId, Spaces};
use self::wait::{Status, Zombie};
use super::alarm::Time;
use super::ending::Ending;
use super::process::Suspended;
use super::threads::ThreadGroup;

/// The parent of a process whose own has ended.
const INIT: u32 = 1;

/// How many ids of reaped processes are remembered.
const MAX_DEPARTED: usize = 1 << 14;

/// No checkpoint holds this, and a rollback drops it.
#[derive(Default)]
pub(super) struct Family {
    /// Every process but the current one, in the order of their turns.
    waiting: VecDeque<Box<Suspended>>,
    zombies: Vec<Zombie>,
    /// The latest ids to be given up. Any other made-up id may be another domain's.
    departed: VecDeque<u32>,
    pub spaces: Spaces,
    pub programs: Programs,
    /// How a program's first process has ended, and until when the others may go on.
    aftermath: Option<(Ending, Time)>,
}

/// A process's place among the others. The default is the first process's.
#[derive(Clone, Copy, Default)]
pub(super) struct Kin {
    /// `None` for the first process, which has the host's parent, process group and session.
    ids: Option<Ids>,
    pub space: SpaceId,
    /// What the parent is sent when the process ends, and what the process is when its parent does.
    exit_signal: i32,
    pub death_signal: i32,
    /// The parent is waiting in `vfork`.
    holds_parent: bool,
    has_run_program: bool,
    has_ended: bool,
    /// Other processes are waiting for their turns.
    pub has_company: bool,
    /// Another process has sent a signal since this one's last turn.
    was_signalled: bool,
    /// Whether the process was stopped when its parent was last told.
    is_known_stopped: bool,
    /// A stop or a continuation that `wait` has yet to report.
    news: Option<Status>,
}

#[derive(Clone, Copy)]
struct Ids {
    parent: u32,
    group: u32,
    session: u32,
}

impl Kin {
    #[inline(always)]
    pub fn is_first(&self) -> bool {
        self.ids.is_none()
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub fn parent(&self) -> u32 {
        let hosts = || rustix::process::Pid::as_raw(rustix::process::getppid()) as u32;
        self.ids.map_or_else(hosts, |ids| ids.parent)
    }

    pub fn group_and_session(&self) -> [u32; 2] {
        let hosts = || cofferdam_os::thread::group_and_session().map(|id| id as u32);
        self.ids.map_or_else(hosts, |ids| [ids.group, ids.session])
    }

    fn is_child_of(&self, parent: u32) -> bool {
        self.ids.is_some_and(|ids| ids.parent == parent)
    }
}

impl Family {
    /// The processes that have not ended, but for the current one.
    pub fn others(&self) -> impl Iterator<Item = &Suspended> + Clone {
        self.waiting.iter().map(|it| &**it).filter(|it| !it.group.kin.has_ended)
    }

    pub fn others_mut(&mut self) -> impl Iterator<Item = &mut ThreadGroup> {
        self.waiting.iter_mut().map(|it| &mut it.group).filter(|it| !it.kin.has_ended)
    }

    /// The processes that have not ended.
    fn living<'a>(
        &'a mut self,
        current: &'a mut ThreadGroup,
    ) -> impl Iterator<Item = &'a mut ThreadGroup> {
        Some(current).filter(|it| !it.kin.has_ended).into_iter().chain(self.others_mut())
    }

    /// The living process that has a thread with this id.
    fn find<'a>(
        &'a mut self,
        current: &'a mut ThreadGroup,
        id: u32,
    ) -> Option<&'a mut ThreadGroup> {
        self.living(current).find_map(|it| it.thread_called(id).is_some().then_some(it))
    }

    /// How many processes there are. One that has ended counts until it is waited for.
    fn len(&self) -> usize {
        1 + self.waiting.len() + self.zombies.len()
    }

    /// The id of some child, if there is any.
    pub fn any_child(&mut self) -> Option<u32> {
        let zombie = self.zombies.first().map(|zombie| zombie.id);
        zombie.or_else(|| self.others_mut().next().map(ThreadGroup::id))
    }

    fn forget(&mut self, id: u32) {
        if self.departed.len() == MAX_DEPARTED {
            self.departed.pop_front();
        }
        self.departed.push_back(id);
    }
}
