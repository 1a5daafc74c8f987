//! A group's settings, from its attributes and `configure`, and the checkpoint that its instances
//! start from.

use std::sync::{Arc, Weak};
use std::time::Duration;

use cofferdam_options::TABLE;
use cofferdam_os::fork::Mutex;
use cofferdam_runtime::monitor::Enclosure;
use cofferdam_runtime::policy::PolicyExt;

use super::declaration::{Declaration, Options};
use super::group::Group;
use super::instance::Instance;
use crate::{Checkpoint, Error, ErrorKind, Image, Policy, Result};

const DEFAULT_MAX_REPLY: u64 = 1 << 30;

/// A timeout that suits calls may be far too short for `init`.
const MIN_INIT_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) type Adjust = Arc<dyn Fn(Policy) -> Policy + Send + Sync>;

static ADJUST_ALL: Mutex<Option<Adjust>> = Mutex::new(None);

/// Images that several groups can use, each keyed by its policy's `Debug` text.
static SHARED: Mutex<Vec<(String, Weak<Image>)>> = Mutex::new(Vec::new());

pub(super) fn adjust_all(adjust: Adjust) {
    let _dropped_unlocked = ADJUST_ALL.lock().replace(adjust);
}

pub(super) struct Settings {
    pub policy: Policy,
    /// The policy's timeout, which overrides each function's.
    pub timeout: Option<Duration>,
    pub init_timeout: Option<Duration>,
    pub max_reply: usize,
    /// The function whose entry prepares the domain, and runs `init`.
    pub leader: &'static Declaration,
}

impl Settings {
    pub fn of(group: &Group, adjust: Option<&Adjust>) -> Result<Arc<Self>> {
        let options = || group.members.iter().map(|member| &member.options);
        agreed(group, "`persistent` or `transient`", |it| it.persistent)?;
        agreed(group, "`instances`", |it| it.instances)?;
        let mut policy = declared_policy(group)?;
        if let Some(from_source) = only(group, "`policy`", |it| it.policy.is_some())?.options.policy
        {
            policy = from_source(policy);
        }
        let for_all = ADJUST_ALL.lock().clone();
        policy = for_all.iter().chain(adjust).fold(policy, |policy, adjust| adjust(policy));

        let timeout = cofferdam_runtime::policy::take_timeout(&mut policy);
        let longest = timeout.or(options().filter_map(|it| it.timeout).max());
        let memory = policy.memory_limit();
        let by_default = if memory == u64::MAX { DEFAULT_MAX_REPLY } else { memory };
        Ok(Arc::new(Self {
            timeout,
            init_timeout: longest.map(|timeout| timeout.max(MIN_INIT_TIMEOUT)),
            max_reply: agreed(group, "`max_reply`", |it| it.max_reply)?.unwrap_or(by_default)
                as usize,
            leader: only(group, "`init`", |it| it.init.is_some())?,
            policy,
        }))
    }
}

/// The policy that the members' attributes spell out. Lists add up, and other options must agree.
fn declared_policy(group: &Group) -> Result<Policy> {
    let mut policy = Policy::new();
    for spec in TABLE.iter().filter(|spec| spec.in_attribute) {
        let values = |options: &Options| {
            let given = options.settings.iter().filter(|(name, _)| *name == spec.name);
            given.flat_map(|(_, texts)| *texts).map(|text| spec.kind.parse(text))
        };
        if !spec.kind.is_list() {
            agreed(group, &format!("`{}`", spec.name), |options| values(options).next())?;
        }
        for value in group.members.iter().flat_map(|member| values(&member.options)) {
            let changed = value.and_then(|value| policy.set(spec.key, value));
            policy = changed.map_err(|why| Error::new(ErrorKind::InvalidInput, why))?;
        }
    }
    Ok(policy)
}

/// The value of an option, which those members that set it must agree on.
fn agreed<T: PartialEq>(
    group: &Group,
    option: &str,
    get: impl Fn(&Options) -> Option<T>,
) -> Result<Option<T>> {
    let mut values = group.members.iter().filter_map(|it| Some((it, get(&it.options)?)));
    let Some((first, value)) = values.next() else { return Ok(None) };
    match values.find(|(_, other)| *other != value) {
        Some((second, _)) => Err(conflict(option, first, second)),
        None => Ok(Some(value)),
    }
}

/// The one member that sets an option, or the first member if none does.
fn only(group: &Group, option: &str, sets: fn(&Options) -> bool) -> Result<&'static Declaration> {
    let mut members = group.members.iter().copied().filter(|member| sets(&member.options));
    match (members.next(), members.next()) {
        (Some(first), Some(second)) => Err(conflict(option, first, second)),
        (first, _) => Ok(first.unwrap_or(group.members[0])),
    }
}

fn conflict(option: &str, first: &Declaration, second: &Declaration) -> Error {
    let message = format!(
        "{} and {} share a domain, and each sets {option}: keep it on just one of them",
        first.path, second.path
    );
    Error::new(ErrorKind::InvalidInput, message)
}

pub(super) struct Template {
    pub settings: Arc<Settings>,
    pub image: Arc<Image>,
    checkpoint: Checkpoint,
}

impl Template {
    /// Loads the image and runs `init`. Also returns the instance in which that ran.
    pub fn new(
        group: &'static Group,
        settings: Arc<Settings>,
        edition: u64,
    ) -> Result<(Self, Instance)> {
        let image = image(settings.leader.entry as usize, &settings.policy)?;
        let mut instance = Instance::new(image.spawn()?, group, &settings, edition);
        let checkpoint = instance.set_up()?;
        Ok((Self { settings, image, checkpoint }, instance))
    }

    pub fn instance(&self, group: &'static Group, edition: u64) -> Result<Instance> {
        let around = |domain| Instance::new(domain, group, &self.settings, edition);
        match self.checkpoint.spawn() {
            // The engine cannot copy a checkpoint.
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                let mut instance = around(self.image.spawn()?);
                instance.set_up().and(Ok(instance))
            }
            copy => copy.map(around),
        }
    }
}

/// Loading and translating are most of a first call's cost, so functions share an image if its
/// policy holds nothing that is theirs alone.
fn image(address: usize, policy: &Policy) -> Result<Arc<Image>> {
    // Under a caller's short deadline, loading would start over at each call and never finish.
    let _apart = Enclosure::none();
    if !cofferdam_runtime::policy::may_share_image(policy) {
        return Image::containing(address, policy).map(Arc::new);
    }
    let key = format!("{policy:?}");
    let alike =
        |(other, image): &(String, Weak<Image>)| (*other == key).then(|| image.upgrade())?;
    let images: Vec<_> = SHARED.lock().iter().filter_map(alike).collect();
    if let Some(image) = images.into_iter().find(|image| image.holds(address)) {
        return Ok(image);
    }
    let image = Arc::new(Image::containing(address, policy)?);
    let mut shared = SHARED.lock();
    shared.retain(|(_, image)| image.strong_count() > 0);
    shared.push((key, Arc::downgrade(&image)));
    Ok(image)
}
