//! Each thread's shadow stack, behind the hooks of `-finstrument-functions`.

use std::cell::RefCell;

use cofferdam::ShadowStack;

use super::vault;
use crate::status::Result;
use crate::sys::Text;

thread_local! {
    static SHADOW: RefCell<Option<ShadowStack>> = const { RefCell::new(None) };
}

/// Skips `body` in a signal handler that has interrupted a hook, and in a destructor that outlives
/// the shadow stack. Both of a function's hooks are then skipped, so the function runs unchecked.
#[inline(always)]
fn with_shadow(body: impl FnOnce(&mut Option<ShadowStack>) -> Result) -> Result {
    let run = |cell: &RefCell<_>| cell.try_borrow_mut().map_or(Ok(()), |mut it| body(&mut it));
    SHADOW.try_with(run).unwrap_or(Ok(()))
}

#[inline]
pub fn enter(
    technique: Option<Text>,
    function: usize,
    return_address: usize,
    frame: usize,
) -> Result {
    with_shadow(|shadow| {
        let shadow = match shadow {
            Some(shadow) => shadow,
            None => shadow.insert(ShadowStack::new(vault::technique(technique)?)?),
        };
        Ok(shadow.enter(function, return_address, frame)?)
    })
}

#[inline]
pub fn leave(function: usize, return_address: usize) -> Result {
    with_shadow(|shadow| match shadow {
        Some(shadow) => Ok(shadow.leave(function, return_address)?),
        None => Ok(()),
    })
}
