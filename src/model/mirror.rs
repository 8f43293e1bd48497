//! Ties a working type to the type in which it is stored or sent.

use std::collections::BTreeMap;

/// Converts both ways between two structs that have these fields, each by its own `From`. Those
/// after `each` hold lists, options or maps of such types. With `enum`, the same for variants.
///
/// A field that is added to either struct fails to compile here. Whoever adds it must then decide
/// what becomes of it on disk or on the wire.
macro_rules! mirror {
    ($working:ident <=> $stored:ident $fields:tt) => {
        $crate::model::mirror!(@convert $working, $stored, $fields);
        $crate::model::mirror!(@convert $stored, $working, $fields);
    };
    (enum $working:ident <=> $stored:ident $variants:tt) => {
        $crate::model::mirror!(@match $working, $stored, $variants);
        $crate::model::mirror!(@match $stored, $working, $variants);
    };
    (@match $from:ident, $to:ident, { $($variant:ident $(($value:ident))?),* }) => {
        impl From<$from> for $to {
            fn from(it: $from) -> Self {
                match it {
                    $($from::$variant $(($value))? => Self::$variant $(($value.into()))?,)*
                }
            }
        }
    };
    (@convert $from:ty, $to:ty, { $($field:ident),* $(; each $($many:ident),*)? }) => {
        impl From<$from> for $to {
            fn from(it: $from) -> Self {
                Self {
                    $($field: it.$field.into(),)*
                    $($($many: $crate::model::EachInto::each_into(it.$many),)*)?
                }
            }
        }
    };
}

pub(crate) use mirror;

/// `Into`, for each element.
pub trait EachInto<T> {
    fn each_into(self) -> T;
}

impl<A: Into<B>, B> EachInto<Vec<B>> for Vec<A> {
    fn each_into(self) -> Vec<B> {
        self.into_iter().map(A::into).collect()
    }
}

impl<A: Into<B>, B> EachInto<Option<B>> for Option<A> {
    fn each_into(self) -> Option<B> {
        self.map(A::into)
    }
}

impl<K: Ord, A: Into<B>, B> EachInto<BTreeMap<K, B>> for BTreeMap<K, A> {
    fn each_into(self) -> BTreeMap<K, B> {
        let pairs = self.into_iter();
        pairs.map(|(key, value)| (key, value.into())).collect()
    }
}
