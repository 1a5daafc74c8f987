//! Checks that sandboxed functions work in whatever way this has been built.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use cofferdam::{ErrorKind, Result, sandbox};

#[cfg(own_allocator)]
mod bump {
    use std::alloc::{GlobalAlloc, Layout};
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    const SIZE: usize = 128 << 20;
    static mut ARENA: [u8; SIZE] = [0; SIZE];

    #[global_allocator]
    static BUMP: Bump = Bump(AtomicUsize::new(0));
    struct Bump(AtomicUsize);

    unsafe impl GlobalAlloc for Bump {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            let room = layout.size() + layout.align();
            let used = self.0.fetch_add(room, Relaxed);
            let start = (&raw mut ARENA).cast::<u8>().wrapping_add(used);
            let aligned = start.wrapping_add(start.align_offset(layout.align()));
            if used + room <= SIZE { aligned } else { std::ptr::null_mut() }
        }

        unsafe fn dealloc(&self, _: *mut u8, _: Layout) {}
    }
}

unsafe extern "C" {
    fn crc32(start: u64, bytes: *const u8, length: u32) -> u64;
    fn fork() -> i32;
    fn waitpid(child: i32, status: &mut i32, options: i32) -> i32;
}

static STAGE: AtomicU32 = AtomicU32::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn construct() {
        STAGE.fetch_add(1, Relaxed);
    }
    construct
};

/// # Safety
/// `offset` is 0.
#[sandbox]
unsafe fn checksum(bytes: &[u8], offset: usize) -> Result<u64> {
    Ok(unsafe { crc32(0, bytes.as_ptr().wrapping_add(offset), bytes.len() as u32) })
}

#[sandbox(persistent)]
fn stage() -> u32 {
    STAGE.fetch_add(1, Relaxed)
}

#[sandbox(engine = "process")]
fn in_another_process(text: String) -> usize {
    text.len()
}

fn main() {
    STAGE.store(100, Relaxed);
    let own = std::env::current_exe().unwrap();
    std::fs::remove_file(&own).unwrap();
    std::fs::write(&own, "another version").unwrap();

    assert_eq!([stage(), stage()], [1, 2]);
    let large = vec![7; 200_000];
    unsafe {
        assert_eq!(checksum(b"hello", 2 << 30).unwrap_err().kind(), ErrorKind::BadRead);
        assert_eq!(checksum(&large, 0).unwrap(), crc32(0, large.as_ptr(), 200_000));
    }

    let mut steps = Vec::new();
    let panic = library::divide(1, 0, &mut steps).unwrap_err();
    assert_eq!(panic.kind(), ErrorKind::Panic);
    assert_eq!(panic.message(), Some("attempt to divide by zero"));
    assert_eq!(library::divide(6, 3, &mut steps).unwrap(), 2);
    assert_eq!(steps, ["guest: true"]);

    // A forked child has its own copy of a persistent domain.
    let (child, mut status) = (unsafe { fork() }, -1);
    assert_eq!([stage(), stage()], [3, 4]);
    if child == 0 {
        return;
    }
    assert_eq!((unsafe { waitpid(child, &mut status, 0) }, status), (child, 0));

    const ANY_CHILD_WITHOUT_WAITING: i32 = 0x4000_0001;
    assert_eq!(in_another_process("four".into()), 4);
    assert_eq!(unsafe { waitpid(-1, &mut status, ANY_CHILD_WITHOUT_WAITING) }, 0);
    println!("main has run once");
}
