//! Errors as values that can cross between domains.

use bytemuck::Contiguous;
use serde_core::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Error, ErrorKind};

/// Lets a sandboxed function return an `Error`. The kind and the first line are kept, in a form
/// that may change between versions.
impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (context, text) = match self.message() {
            Some(message) if self.0.report.is_some() => {
                ([&[self.kind().to_string()], &self.0.context[..]].concat(), message.into())
            }
            Some(message) => (self.0.context.clone(), message.into()),
            None => (Vec::new(), self.to_string()),
        };
        (self.kind().into_integer(), context, text).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (kind, context, text): (u8, Vec<String>, String) =
            Deserialize::deserialize(deserializer)?;
        let kind = ErrorKind::from_integer(kind)
            .ok_or_else(|| de::Error::custom("no such kind of error"))?;
        Ok(context.into_iter().fold(Self::new(kind, text), Self::context))
    }
}
