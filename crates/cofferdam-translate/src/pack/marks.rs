//! Marks in a pack. There is one for most instructions, so they are stored in about three bytes.
//!
//! A mark is an offset, a guest address and the number of a [`State`]. Marks come in *groups*: the
//! first offset and address, and where the group's steps start. A *step* leads to the next mark, in
//! three numbers of variable length.

use crate::frame::{Regs, Stretch};
use crate::{Frame, Mark};

/// Bounds the steps that one search reads.
const GROUP: usize = 32;

/// All of a mark but its two addresses. Few differ, so a pack lists each once.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct State(pub [u32; 3]);

impl State {
    pub fn of(mark: &Mark) -> Self {
        let Frame { delta, holder, probed } = mark.frame;
        // A landing stands for no instruction, wherever the code is.
        let has_address = mark.guest != 0;
        let small = [holder, probed.into(), mark.kind as u8, has_address.into()];
        let registers = u32::from(mark.borrowed.0) << 16 | u32::from(mark.based.0);
        Self([delta as u32, u32::from_le_bytes(small), registers])
    }

    pub fn of_frame(frame: Frame) -> Self {
        let (borrowed, based) = Default::default();
        Self::of(&Mark { host: 0, guest: 1, frame, borrowed, based, kind: Stretch::Start })
    }

    pub fn frame(self) -> Frame {
        let [holder, probed, ..] = self.0[1].to_le_bytes();
        Frame { delta: self.0[0] as i32, holder: holder % 16, probed: probed != 0 }
    }

    pub fn mark(self, host: u32, guest: u32) -> Mark {
        let [_, _, kind, has_address] = self.0[1].to_le_bytes();
        let kinds = [Stretch::Copied, Stretch::Start, Stretch::Wild];
        Mark {
            host,
            guest: if has_address == 0 { 0 } else { guest },
            frame: self.frame(),
            borrowed: Regs((self.0[2] >> 16) as u16),
            based: Regs(self.0[2] as u16),
            kind: kinds.into_iter().find(|&it| it as u8 == kind).unwrap_or(Stretch::Inside),
        }
    }
}

#[derive(Default)]
pub(super) struct Writer {
    pub groups: Vec<[u32; 3]>,
    pub steps: Vec<u8>,
    last: [u32; 2],
    /// How many more marks the last group takes.
    room: usize,
}

impl Writer {
    /// Goes on after the marks of an earlier pack.
    pub fn after(groups: &[[u32; 3]], steps: &[u8]) -> Self {
        Self { groups: groups.into(), steps: steps.into(), ..Self::default() }
    }

    /// Offsets must not descend. A mark with no `guest` address has a state that says so.
    #[inline]
    pub fn push(&mut self, host: u32, guest: Option<u32>, state: u32) {
        let guest = guest.unwrap_or(self.last[1]);
        if self.room == 0 {
            self.groups.push([host, guest, self.steps.len() as u32]);
            (self.last, self.room) = ([host, guest], GROUP);
        }
        let distance = guest.wrapping_sub(self.last[1]) as i32;
        for mut number in [host - self.last[0], (distance << 1 ^ distance >> 31) as u32, state] {
            while number >= 0x80 {
                self.steps.push(number as u8 | 0x80);
                number >>= 7;
            }
            self.steps.push(number as u8);
        }
        (self.last, self.room) = ([host, guest], self.room - 1);
    }
}

/// The offset, guest address and state of the last mark at or before `offset`.
pub(super) fn find(groups: &[[u32; 3]], steps: &[u8], offset: u32) -> Option<[u32; 3]> {
    let next = groups.partition_point(|group| group[0] <= offset);
    let [mut host, mut guest, start] = groups[next.checked_sub(1)?];
    let end = groups.get(next).map_or(steps.len(), |group| group[2] as usize);
    let (mut steps, mut found) = (steps.get(start as usize..end)?, None);
    while let Some(distance) = take_number(&mut steps) {
        let (folded, state) = (take_number(&mut steps)?, take_number(&mut steps)?);
        host = host.checked_add(distance)?;
        guest = guest.wrapping_add(folded >> 1 ^ (folded & 1).wrapping_neg());
        if host > offset {
            break;
        }
        found = Some([host, guest, state]);
    }
    found
}

fn take_number(bytes: &mut &[u8]) -> Option<u32> {
    let number = bytes.split_off(..=bytes.iter().position(|&byte| byte < 0x80)?)?;
    Some(number.iter().rev().fold(0, |sum, byte| sum << 7 | u32::from(byte & 0x7f)))
}
