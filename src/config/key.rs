//! Keys declared once. One table gives parsing, suggestions, the reference and `export --ini`, and
//! each key is a value of its own, so that no reader can misspell it or mistake its type.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::path::Path;

use super::{FromValue, Kind};

pub type Word = &'static str;
pub type FilePath = &'static Path;

#[derive(Clone, Copy, Debug)]
pub struct Property {
    pub name: &'static str,
    pub kind: Kind,
    pub unset: Unset,
    pub help: &'static str,
    /// NNTrainer lacks this key.
    pub added: bool,
}

/// What leaving a key out means.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unset {
    Required,
    Optional,
    Default(&'static str),
}

pub type Table = &'static [Property];

impl Property {
    /// An optional key.
    pub const fn new(name: &'static str, kind: Kind, help: &'static str) -> Self {
        let unset = Unset::Optional;
        Self {
            name,
            kind,
            unset,
            help,
            added: false,
        }
    }

    pub const fn help(mut self, help: &'static str) -> Self {
        self.help = help;
        self
    }

    pub const fn added(mut self) -> Self {
        self.added = true;
        self
    }

    pub const fn required(mut self) -> Self {
        self.unset = Unset::Required;
        self
    }

    pub const fn default(mut self, value: &'static str) -> Self {
        self.unset = Unset::Default(value);
        self
    }
}

impl PartialEq for Property {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Display for Property {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name)
    }
}

/// A property whose value is read as a `T`. Text and paths are borrowed from their section.
pub struct Key<T> {
    pub property: Property,
    read_as: PhantomData<fn() -> T>,
}

impl<T: FromValue<'static>> Key<T> {
    /// A type that does not fit the property fails to compile.
    pub const fn new(mut property: Property) -> Self {
        assert!(
            property.kind.form() == T::FORM,
            "a key is not read as the type of its kind"
        );
        assert!(
            T::MAY_BE_UNSET || !matches!(property.unset, Unset::Optional),
            "a key that may be unset is read as an `Option`"
        );
        if let [b'r', b'#', ..] = property.name.as_bytes() {
            property.name = property.name.split_at(2).1;
        }
        Self {
            property,
            read_as: PhantomData,
        }
    }
}

impl<T> Deref for Key<T> {
    type Target = Property;

    fn deref(&self) -> &Property {
        &self.property
    }
}

impl<T> fmt::Display for Key<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.property.fmt(formatter)
    }
}

/// Declares a constant with a field for each key, and with `table`, which lists them all. A key's
/// comment is its help; after its `Kind` come calls of `Property`'s methods. `use` lists a property
/// that is declared elsewhere.
macro_rules! keys {
    ($visible:vis $group:ident: $(use $first:expr;)* $(
        $(#[doc = $help:literal])+
        $name:ident: $type:ty = $kind:expr $(, $method:ident $(($argument:expr))?)*;
        $(use $shared:expr;)*
    )+) => {
        #[allow(dead_code, non_camel_case_types, clippy::upper_case_acronyms)]
        $visible struct $group {
            $(pub $name: &'static $crate::config::Key<$type>,)+
            pub table: $crate::config::Table,
        }

        #[allow(non_upper_case_globals, unused_imports)]
        $visible const $group: $group = {
            $(const $name: &$crate::config::Key<$type> = &$crate::config::Key::new({
                use $crate::config::Kind::*;
                let help = concat!($($help),+).trim_ascii_start();
                $crate::config::Property::new(stringify!($name), $kind, help)$(.$method($($argument)?))*
            });)+
            $group { $($name,)+ table: &[$($first,)* $($name.property, $($shared,)*)+] }
        };
    };
}
pub(crate) use keys;
