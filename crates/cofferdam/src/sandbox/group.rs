//! The functions that share a domain, and the instances of that domain.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use super::deadlock;
use super::declaration::Declaration;
use super::instance::Instance;
use super::template::{Adjust, Settings, Template};
use crate::image::Meter;
use crate::pool::{Executor, Owner, Permit, RawPool};
use crate::{Canceller, Error, ErrorKind, Result};
use cofferdam_os::fork::Mutex;

/// Enough instances that callers seldom wait, even behind calls that hang until their deadline.
const MIN_TRANSIENT_INSTANCES: usize = 64;

/// A group is never dropped, so a thread for its `async` calls ends after this long with no work.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Group {
    /// The function's path or the type's, or the crate's name and the domain's.
    pub name: String,
    pub members: Vec<&'static Declaration>,
    pub is_persistent: bool,
    pub meter: Meter,
    instances: usize,
    /// Its capacity is 1 until an instance exists, so that only one caller loads the image and
    /// runs `init`.
    pool: RawPool<&'static Self>,
    /// Counts the changes of policy. An instance of an earlier edition is not used again.
    edition: AtomicU64,
    recipe: Mutex<Recipe>,
}

#[derive(Clone, Default)]
struct Recipe {
    adjust: Option<Adjust>,
    template: Option<Arc<Template>>,
}

impl Group {
    pub fn new(members: Vec<&'static Declaration>) -> Self {
        let (first, options) = (members[0], || members.iter().map(|member| &member.options));
        let domain = first.options.domain;
        let keeps_state = domain.is_some() || first.block.is_some();
        let is_persistent = options().find_map(|it| it.persistent).unwrap_or(keeps_state);
        let instances = options().find_map(|it| it.instances).unwrap_or_else(|| {
            let cpus = || std::thread::available_parallelism().map_or(1, usize::from);
            if is_persistent { 1 } else { MIN_TRANSIENT_INSTANCES.max(2 * cpus()) }
        });
        let path = first.block.unwrap_or(first).path;
        let name = domain.map_or(path.into(), |name| format!("{}::{name}", first.krate()));
        Self {
            meter: Meter::new(&name),
            name,
            is_persistent,
            instances,
            pool: RawPool::new(instances, Executor::new("cofferdam-call", IDLE_TIMEOUT))
                .starting_at(1),
            edition: 0.into(),
            recipe: Mutex::default(),
            members,
        }
    }

    /// Finds the group whose name ends with `name`. Fails unless there is exactly one.
    pub fn named(name: &str) -> Result<&'static Self> {
        let mut groups: Vec<_> = Declaration::all().map(Declaration::group).collect();
        groups.sort_by_key(|&group| (&group.name, std::ptr::from_ref(group)));
        groups.dedup_by_key(|group| std::ptr::from_ref(*group));
        let list =
            |groups: &[&Self]| groups.iter().map(|it| &*it.name).collect::<Vec<_>>().join(", ");
        let found: Vec<_> = groups.iter().copied().filter(|it| is_called(&it.name, name)).collect();
        let message = match found[..] {
            [only] => return Ok(only),
            [] => format!("no sandbox is called {name:?}: there are [{}]", list(&groups)),
            _ => format!("{name:?} could be any of [{}]: give more of its path", list(&found)),
        };
        Err(Error::new(ErrorKind::InvalidInput, message))
    }

    /// Starts a new edition, with a new adjustment if one is given.
    pub fn adjust(&'static self, adjust: Option<Adjust>) {
        let mut recipe = self.recipe.lock();
        let adjust = adjust.or(recipe.adjust.clone());
        let old = std::mem::replace(&mut *recipe, Recipe { adjust, template: None });
        self.edition.fetch_add(1, Relaxed);
        drop(recipe);
        drop(old);
        self.pool.clear(&self);
    }

    /// How many instances there may be now.
    pub fn capacity(&self) -> usize {
        self.pool.capacity()
    }

    pub fn settings(&self) -> Result<Arc<Settings>> {
        let Recipe { adjust, template } = self.recipe.lock().clone();
        template.map_or_else(|| Settings::of(self, adjust.as_ref()), |it| Ok(it.settings.clone()))
    }

    /// Makes an instance if there is none, and translates the members.
    pub fn prepare(&'static self) -> Result<()> {
        if self.recipe.lock().template.is_none() {
            drop(self.lease()?);
        }
        let entries: Vec<_> = self.members.iter().map(|member| member.entry as usize).collect();
        let template = self.recipe.lock().template.clone();
        template.map_or(Ok(()), |template| template.image.prepare_own(&entries))
    }

    /// An instance that no pool has, for an object.
    pub fn own_instance(&'static self) -> Result<Instance> {
        // The pool has one caller load the image, while the others wait.
        let is_loaded = self.recipe.lock().template.is_some();
        let idle = if is_loaded { self.pool.take_idle(&self) } else { self.lease()?.into_item() };
        idle.map_or_else(|| self.make(), Ok)
    }

    /// Takes an instance, and waits if all are in use. The instance is not recycled afterwards,
    /// since its next call makes any rollback that is due.
    #[inline(always)]
    pub fn lease(&'static self) -> Result<Permit<&'static Self>> {
        self.pool.acquire(&self)
    }
}

impl Owner for &'static Group {
    type Item = Instance;

    #[inline(always)]
    fn pool(&self) -> &RawPool<Self> {
        &self.pool
    }

    fn make(&self) -> Result<Instance> {
        let (Recipe { adjust, template }, edition) = {
            let recipe = self.recipe.lock();
            (recipe.clone(), self.edition.load(Relaxed))
        };
        if let Some(template) = template {
            return template.instance(self, edition);
        }
        let (template, instance) =
            Template::new(self, Settings::of(self, adjust.as_ref())?, edition)?;
        let (template, mut recipe) = (Arc::new(template), self.recipe.lock());
        if edition == self.edition.load(Relaxed) {
            recipe.template.get_or_insert_with(|| template.clone());
        }
        drop(recipe);
        self.pool.set_capacity(self, self.instances);
        Ok(instance)
    }

    #[inline(always)]
    fn is_current(&self, instance: &Instance) -> bool {
        instance.edition == Some(self.edition.load(Relaxed))
    }

    fn recycle(&self, instance: &mut Instance) -> bool {
        instance.domain.disown_cancellers();
        instance.domain.recover().is_ok()
    }

    /// To end a persistent domain's call would lose the state that other callers rely on.
    fn canceller(&self, instance: &mut Instance) -> Result<Option<Canceller>> {
        (!self.is_persistent).then(|| instance.domain.canceller()).transpose()
    }

    fn wait(&self, permit: &Receiver<Permit<Self>>) -> Result<Permit<Self>> {
        deadlock::wait(self, permit)
    }
}

/// True if `name` is `path`, or its last segments.
pub(super) fn is_called(path: &str, name: &str) -> bool {
    path.strip_suffix(name).is_some_and(|start| start.is_empty() || start.ends_with("::"))
}
