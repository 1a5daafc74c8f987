//! The functions that share a domain, and the instances of that domain.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use cofferdam_os::fork::Mutex;

use super::declaration::Declaration;
use super::instance::Instance;
use super::nesting::Wait;
use super::shelf::Shelf;
use super::task::Workers;
use super::template::{Adjust, Settings, Template};
use crate::{Error, ErrorKind, Result};

/// Enough that callers seldom wait, even behind calls that hang until their deadline.
const MIN_TRANSIENT_INSTANCES: usize = 64;

pub(super) struct Group {
    /// The function's path, or the crate's name and the domain's.
    pub name: String,
    pub members: Vec<&'static Declaration>,
    pub is_persistent: bool,
    pub instances: usize,
    pub workers: Workers,
    shelf: Shelf<Instance>,
    /// Counts the changes of policy. An instance from before one is not used again.
    edition: AtomicU64,
    /// Until it is, one caller loads the image and runs `init`, and the others wait.
    is_loaded: AtomicBool,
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
        let is_persistent = options().find_map(|it| it.persistent).unwrap_or(domain.is_some());
        let instances = options().find_map(|it| it.instances).unwrap_or_else(|| {
            let cpus = || std::thread::available_parallelism().map_or(1, usize::from);
            if is_persistent { 1 } else { MIN_TRANSIENT_INSTANCES.max(2 * cpus()) }
        });
        Self {
            name: domain.map_or(first.path.into(), |name| format!("{}::{name}", first.krate())),
            is_persistent,
            instances,
            workers: Workers::default(),
            shelf: Shelf::new(instances),
            edition: 0.into(),
            is_loaded: false.into(),
            recipe: Mutex::default(),
            members,
        }
    }

    /// The one group that goes by `name`.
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
    pub fn adjust(&self, adjust: Option<Adjust>) {
        let mut recipe = self.recipe.lock();
        let adjust = adjust.or(recipe.adjust.clone());
        let old = std::mem::replace(&mut *recipe, Recipe { adjust, template: None });
        self.edition.fetch_add(1, Relaxed);
        drop(recipe);
        drop((old, self.shelf.clear()));
    }

    /// How many instances there may be now.
    pub fn capacity(&self) -> usize {
        if self.is_loaded.load(Relaxed) { self.instances } else { 1 }
    }

    pub fn settings(&self) -> Result<Arc<Settings>> {
        let Recipe { adjust, template } = self.recipe.lock().clone();
        template.map_or_else(|| Settings::of(self, adjust.as_ref()), |it| Ok(it.settings.clone()))
    }

    /// Takes an instance, and waits if all are in use.
    #[inline(always)]
    pub fn lease(&'static self) -> Result<Lease> {
        match self.shelf.take_nearest() {
            Some(instance) if self.is_current(&instance) => Ok(Lease(self, Some(instance))),
            other => self.lease_slowly(other),
        }
    }

    #[inline(always)]
    fn is_current(&self, instance: &Instance) -> bool {
        instance.edition == Some(self.edition.load(Relaxed))
    }

    #[cold]
    fn lease_slowly(&'static self, mut found: Option<Box<Instance>>) -> Result<Lease> {
        if found.is_none() {
            found = self.shelf.take(|| self.capacity(), Wait::for_group(self).as_mut())?;
        }
        // An empty lease gives its place up, should making an instance fail.
        let mut lease = Lease(self, found.filter(|instance| self.is_current(instance)));
        if lease.1.is_none() {
            lease.1 = Some(Box::new(self.make_instance()?));
        }
        Ok(lease)
    }

    fn make_instance(&'static self) -> Result<Instance> {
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
        self.is_loaded.store(true, Relaxed);
        self.shelf.wake_next();
        Ok(instance)
    }
}

/// Whether `name` is `path`, or the end of it.
pub(super) fn is_called(path: &str, name: &str) -> bool {
    path.strip_suffix(name).is_some_and(|start| start.is_empty() || start.ends_with("::"))
}

/// An instance that one caller has to itself.
pub(super) struct Lease(&'static Group, Option<Box<Instance>>);

impl Lease {
    #[inline(always)]
    pub fn instance(&mut self) -> &mut Instance {
        self.1.as_mut().expect("a lease is filled before it is handed out")
    }
}

impl Drop for Lease {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.shelf.put_back(self.1.take());
    }
}
