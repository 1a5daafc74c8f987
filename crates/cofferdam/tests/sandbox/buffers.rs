//! Arguments that are not copied.

use cofferdam::ErrorKind::*;
use cofferdam::sandbox::Buffer;
use cofferdam::{Result, sandbox};
use testkit::fails;

use crate::start;

#[sandbox(domain = "buffers")]
fn double(from: &Buffer, to: &mut Buffer) -> [usize; 2] {
    to.iter_mut().zip(from.iter()).for_each(|(to, from)| *to = 2 * from);
    [from.as_ptr().addr(), to.as_ptr().addr()]
}

#[allow(unsafe_code)]
#[sandbox(domain = "buffers")]
fn scribble(_lent: &Buffer, address: usize) -> Result<()> {
    // SAFETY: none, which is the point.
    unsafe { (address as *mut u8).write_volatile(99) };
    Ok(())
}

#[test]
fn a_guest_reaches_a_buffer_only_as_the_present_call_borrows_it() {
    start();
    let [mut a, mut b] = [(); 2].map(|()| Buffer::new(10_000).unwrap());
    for value in [1, 2] {
        a.fill(value);
        double(&a, &mut b);
        assert_eq!(*b, [2 * value; 10_000]);
    }
    let [at_b, at_a] = double(&b, &mut a);
    fails(scribble(&b, at_a), BadWrite, "scribble");
    fails(scribble(&b, at_b), BadWrite, "scribble");
    assert_eq!((a[0], b[0]), (8, 4));
}

#[test]
fn a_buffer_is_not_lent_where_the_borrow_could_end_too_soon() {
    #[sandbox]
    fn length(buffer: &Buffer) -> Result<usize> {
        Ok(buffer.len())
    }
    #[sandbox]
    fn pass_on(buffer: &Buffer) -> Result<usize> {
        length(buffer)
    }
    #[sandbox]
    async fn later(buffer: &mut Buffer) -> Result<usize> {
        Ok(buffer.len())
    }
    start();
    let mut buffer = Buffer::new(3).unwrap();
    assert_eq!(length(&buffer).unwrap(), 3);
    fails(pass_on(&buffer), InvalidInput, "pass a slice of it");
    fails(crate::tasks::block_on(later(&mut buffer)), InvalidInput, "pass a slice of it");
}
