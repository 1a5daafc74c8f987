//! The one place that lists the engines, and chooses among them.

use std::sync::Arc;

use super::EngineState;
use super::backend::{Backend, Instance, Origin, Translations};
#[cfg(keys)]
use super::keys::KeysBackend;
#[cfg(process)]
use super::process::ProcessBackend;
#[cfg(translate)]
use super::translate::{Idle, SLOT_CACHE, Thawed, TranslateBackend, inherit_shadow};
use crate::memory::{BadAddress, GuestMemory, Outline, Rights};
use crate::{Engine, Error, ErrorKind, Policy, Result};

/// An enum and not a trait object, so that calls are inlined. A tag of its own is quicker to test
/// than one that is folded into a field.
#[allow(clippy::large_enum_variant, reason = "a box would cost each call a load")]
#[repr(u8)]
pub(super) enum AnyBackend {
    #[cfg(translate)]
    Translate(Instance<TranslateBackend>),
    /// A translate domain between operations, whose slot another may take.
    #[cfg(translate)]
    Idle(Idle),
    #[cfg(keys)]
    Keys(Instance<KeysBackend>),
    #[cfg(process)]
    Process(Instance<ProcessBackend>),
}

/// Evaluates `$body` with whichever [`Instance`] there is. Without an arm for [`Idle`], the caller
/// must have woken the backend.
macro_rules! dispatch {
    ($any:expr, $instance:pat => $body:expr) => {
        dispatch!($any, $instance => $body, Idle(_) => unreachable!("a domain is woken before it runs"))
    };
    ($any:expr, $instance:pat => $body:expr, Idle($idle:pat) => $otherwise:expr) => {
        match $any {
            #[cfg(translate)]
            AnyBackend::Translate($instance) => $body,
            #[cfg(translate)]
            AnyBackend::Idle($idle) => $otherwise,
            #[cfg(keys)]
            AnyBackend::Keys($instance) => $body,
            #[cfg(process)]
            AnyBackend::Process($instance) => $body,
        }
    };
}
pub(super) use dispatch;

impl AnyBackend {
    /// An empty slot, under the engine that the policy chooses. `auto` never chooses keys, which is
    /// not promised against hostile code.
    pub fn new(policy: &Policy) -> Result<Self> {
        match policy.engine {
            Engine::Auto if policy.is_private => {
                Self::start(Engine::Process, policy, Origin::Nothing)
            }
            Engine::Auto => Self::start(Engine::Translate, policy, Origin::Nothing)
                .or_else(|why| Self::fall_back(why, policy, Origin::Nothing)),
            engine => Self::start(engine, policy, Origin::Nothing),
        }
    }

    /// A backend that holds `state`.
    pub fn thaw(state: &Arc<EngineState>, policy: &Arc<Policy>) -> Result<Self> {
        match state.capabilities().engine {
            #[cfg(translate)]
            Engine::Translate => match SLOT_CACHE.thaw(state, policy) {
                Ok(Thawed::InSlot(instance)) => Ok(Self::Translate(instance)),
                Ok(Thawed::Idle(idle)) => Ok(Self::Idle(idle)),
                Err(why) => Self::fall_back(why, policy, Origin::Checkpoint(state)),
            },
            engine => Self::start(engine, policy, Origin::Checkpoint(state)),
        }
    }

    /// An empty slot, under the engine that made `translations`.
    pub fn with_translations(policy: &Policy, translations: &Translations) -> Result<Self> {
        let origin = Origin::Code(translations);
        Self::start(translations.engine, policy, origin).or_else(|why| match translations.engine {
            Engine::Translate => Self::fall_back(why, policy, origin),
            _ => Err(why),
        })
    }

    /// An empty slot with more addresses than this one, if the policy allows another engine.
    pub fn larger(&self, policy: &Policy) -> Option<Self> {
        let engine = dispatch!(self, it => it.capabilities().engine);
        (engine == Engine::Translate && may_fall_back(policy)).then_some(())?;
        let larger = Self::start(Engine::Process, policy, Origin::Nothing);
        larger.inspect_err(|why| tracing::warn!(%why, "cannot move to the process engine")).ok()
    }

    fn start(engine: Engine, policy: &Policy, origin: Origin<'_>) -> Result<Self> {
        #[cfg(target_arch = "x86_64")]
        cofferdam_os::fork::add_hook(&super::decoder::FINISH_TABLES);
        match engine {
            #[cfg(translate)]
            Engine::Translate => Instance::new(policy, origin).map(Self::Translate),
            #[cfg(keys)]
            Engine::Keys => Instance::new(policy, origin).map(Self::Keys),
            #[cfg(process)]
            Engine::Process => Instance::new(policy, origin).map(Self::Process),
            _ => Err(not_built(engine)),
        }
    }

    /// Uses the process engine where translate has failed, if the policy allows. Guests have the
    /// same addresses under both, so a checkpoint of one serves the other.
    fn fall_back(why: Error, policy: &Policy, origin: Origin<'_>) -> Result<Self> {
        if !may_fall_back(policy) {
            return Err(why);
        }
        Self::start(Engine::Process, policy, origin).inspect(|_| log_fallback(&why))
    }
}

/// Only the translate engine has more domains than slots.
#[cfg(translate)]
impl AnyBackend {
    #[inline(always)]
    pub fn wake(&mut self) -> Result<()> {
        if matches!(self, Self::Idle(_)) { self.check_out() } else { Ok(()) }
    }

    #[inline(always)]
    pub fn rest(&mut self) {
        if matches!(self, Self::Translate(instance) if instance.backend.has_borrowed_slot()) {
            self.check_in();
        }
    }

    pub fn retire(&mut self, state: &EngineState) {
        if let Self::Translate(instance) = self
            && let Some(husk) = SLOT_CACHE.prepare_spare(instance, state)
            && let Self::Translate(instance) = std::mem::replace(self, Self::Idle(husk))
        {
            SLOT_CACHE.keep_spare(instance, state);
        }
    }

    pub fn inherit_return_addresses(&mut self, parent: &Self, outline: &Outline) -> Result<()> {
        match (self, parent) {
            (Self::Translate(child), Self::Translate(parent)) => {
                inherit_shadow(&mut child.thread, &parent.thread, outline)
            }
            _ => Ok(()),
        }
    }

    #[cold]
    pub fn read_idle(idle: &Idle, address: u64, into: &mut [u8]) -> Result<(), BadAddress> {
        idle.memory.check(address, into.len() as u64, Rights::READ)?;
        let outcome = idle.memory.read(address, into);
        // A read cannot change the engine, so with no slot to be had it uses a throwaway copy.
        #[cfg(process)]
        if outcome.is_err()
            && let Some(Ok(copy)) = idle.unpark_under::<ProcessBackend>(may_fall_back)
        {
            return copy.backend.memory().read(address, into);
        }
        outcome
    }

    #[cold]
    pub fn write_idle(&mut self, address: u64, bytes: &[u8]) -> Result<(), BadAddress> {
        let Self::Idle(idle) = self else { return Err(BadAddress(address)) };
        idle.memory.check_writable(address, bytes.len() as u64)?;
        let outcome = idle.memory.write(address, bytes);
        #[cfg(process)]
        if outcome.is_err()
            && let Some(Ok(mut instance)) = idle.unpark_under::<ProcessBackend>(may_fall_back)
        {
            instance.backend.memory_mut().write(address, bytes)?;
            *self = Self::Process(instance);
            return Ok(());
        }
        outcome
    }

    #[cold]
    fn check_out(&mut self) -> Result<()> {
        let Self::Idle(idle) = self else { return Ok(()) };
        *self = match idle.check_out() {
            Ok(instance) => Self::Translate(instance),
            #[cfg(process)]
            Err(why) => match idle.unpark_under(may_fall_back) {
                Some(instance) => Self::Process(instance.inspect(|_| log_fallback(&why))?),
                None => return Err(why),
            },
            #[cfg(not(process))]
            Err(why) => return Err(why),
        };
        Ok(())
    }

    #[cold]
    fn check_in(&mut self) {
        if let Self::Translate(instance) = self
            && let Some((handle, idle)) = instance.backend.stand_in()
            && let Self::Translate(instance) = std::mem::replace(self, Self::Idle(idle))
        {
            handle.check_in(Box::new(instance));
        }
    }
}

#[cfg(not(translate))]
impl AnyBackend {
    pub fn wake(&mut self) -> Result<()> {
        Ok(())
    }

    pub fn rest(&mut self) {}

    pub fn inherit_return_addresses(&mut self, _: &Self, _: &Outline) -> Result<()> {
        Ok(())
    }

    pub fn retire(&mut self, _: &EngineState) {}
}

fn may_fall_back(policy: &Policy) -> bool {
    cfg!(process) && policy.engine == Engine::Auto && !policy.checks_returns
}

fn log_fallback(why: &Error) {
    tracing::info!(%why, "using the process engine");
}

fn not_built(engine: Engine) -> Error {
    let name = engine.name();
    let message = if cfg!(target_arch = "x86_64") || engine == Engine::Process {
        format!("this build has no {name} engine: enable Cofferdam's `{name}` feature")
    } else {
        format!("the {name} engine needs an x86-64 CPU: use the process engine")
    };
    Error::new(ErrorKind::Unsupported, message)
}
