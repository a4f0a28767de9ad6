//! Serde support for values whose text form carries its own version.

use core::fmt;
use core::marker::PhantomData;
use core::str::FromStr;

pub use serde_core::de::Visitor;
pub use serde_core::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Error;

/// Parses a string.
pub struct Parser<T>(pub PhantomData<T>);

impl<T: FromStr<Err = Error>> Visitor<'_> for Parser<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_str<E: serde_core::de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }
}

/// Implements serde's traits by `Display` and `FromStr`.
#[doc(hidden)]
#[macro_export]
macro_rules! serialize_as_text {
    ($name:ty) => {
        impl $crate::serde::Serialize for $name {
            fn serialize<S: $crate::serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }

        impl<'de> $crate::serde::Deserialize<'de> for $name {
            fn deserialize<D: $crate::serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                from.deserialize_str($crate::serde::Parser(core::marker::PhantomData))
            }
        }
    };
}

serialize_as_text!(crate::Address);
