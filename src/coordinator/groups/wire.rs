//! Kafka's encoding of fields, for the messages that `kafka-protocol` lacks or can't read safely:
//! the records of `__consumer_offsets`, and what classic consumers put in their requests.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use uuid::Uuid;

use crate::model::TopicId;

/// In a flexible message lengths are varints, and each struct ends with tagged fields.
pub struct Writer {
    out: Vec<u8>,
    is_flexible: bool,
}

/// Each method gives `None` if the input is malformed. None allocates what a length claims.
pub struct Reader<'a> {
    rest: &'a [u8],
    is_flexible: bool,
}

macro_rules! integers {
    ($($name:ident $put:ident $get:ident),*) => {
        impl Writer {$(
            pub fn $name(&mut self, value: $name) -> &mut Self {
                self.out.$put(value);
                self
            }
        )*}

        impl Reader<'_> {$(
            pub fn $name(&mut self) -> Option<$name> {
                self.rest.$get().ok()
            }
        )*}
    };
}

integers!(i8 put_i8 try_get_i8, i16 put_i16 try_get_i16, i32 put_i32 try_get_i32, i64 put_i64 try_get_i64);

impl Writer {
    /// A message that starts with its type or version.
    pub fn new(version: i16, is_flexible: bool) -> Self {
        let out = version.to_be_bytes().into();
        Self { out, is_flexible }
    }

    pub fn finish(&mut self) -> Bytes {
        std::mem::take(&mut self.out).into()
    }

    pub fn topic_id(&mut self, id: TopicId) -> &mut Self {
        self.out.put_slice(id.0.as_bytes());
        self
    }

    pub fn millis(&mut self, time: Duration) -> &mut Self {
        self.i32(time.as_millis().try_into().unwrap_or(i32::MAX))
    }

    pub fn string(&mut self, text: &str) -> &mut Self {
        self.nullable(Some(text))
    }

    /// Names were checked against the longest string when they arrived.
    pub fn nullable(&mut self, text: Option<&str>) -> &mut Self {
        match (self.is_flexible, text) {
            (true, _) => self.varint(text.map_or(0, |it| it.len() + 1)),
            (false, None) => self.i16(-1),
            (false, Some(text)) => self.i16(text.len().try_into().expect("a name that fits")),
        };
        self.out.put_slice(text.unwrap_or_default().as_bytes());
        self
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.length(bytes.len()).out.put_slice(bytes);
        self
    }

    pub fn array<T>(
        &mut self,
        items: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
        mut write: impl FnMut(&mut Self, T) -> &mut Self,
    ) -> &mut Self {
        let items = items.into_iter();
        self.length(items.len());
        items.for_each(|item| _ = write(self, item));
        self
    }

    /// Ends a struct. The tags must rise.
    pub fn tags(&mut self, fields: impl IntoIterator<Item = Option<(usize, Bytes)>>) -> &mut Self {
        let fields = Vec::from_iter(fields.into_iter().flatten());
        self.varint(fields.len());
        for (tag, field) in fields {
            self.varint(tag).varint(field.len()).out.put_slice(&field);
        }
        self
    }

    /// A field for [`Writer::tags`].
    pub fn tag(tag: usize, write: impl FnOnce(&mut Self) -> &mut Self) -> Option<(usize, Bytes)> {
        let mut field = Self {
            out: Vec::new(),
            is_flexible: true,
        };
        Some((tag, write(&mut field).finish()))
    }

    fn length(&mut self, length: usize) -> &mut Self {
        match self.is_flexible {
            true => self.varint(length + 1),
            false => self.i32(length as i32),
        }
    }

    fn varint(&mut self, mut value: usize) -> &mut Self {
        while value >= 0x80 {
            self.out.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.out.push(value as u8);
        self
    }
}

impl<'a> Reader<'a> {
    /// Gives the type or version that the message starts with, and the rest.
    pub fn new(rest: &'a [u8], is_flexible: bool) -> Option<(i16, Self)> {
        let mut reader = Self { rest, is_flexible };
        Some((reader.i16()?, reader))
    }

    pub fn topic_id(&mut self) -> Option<TopicId> {
        let bytes = self.rest.split_off(..16)?;
        Uuid::from_slice(bytes).ok().map(TopicId)
    }

    pub fn millis(&mut self) -> Option<Duration> {
        Some(Duration::from_millis(self.i32()?.max(0) as u64))
    }

    pub fn string(&mut self) -> Option<&'a str> {
        self.nullable()?
    }

    pub fn nullable(&mut self) -> Option<Option<&'a str>> {
        let length = match self.is_flexible {
            true => self.varint()?.checked_sub(1),
            false => self.i16()?.try_into().ok(),
        };
        match length {
            Some(length) => Some(Some(str::from_utf8(self.rest.split_off(..length)?).ok()?)),
            None => Some(None),
        }
    }

    /// Null reads as empty.
    pub fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.length()?;
        self.rest.split_off(..length)
    }

    /// Null reads as empty.
    pub fn array<T, C: FromIterator<T>>(
        &mut self,
        mut read: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<C> {
        (0..self.length()?).map(|_| read(self)).collect()
    }

    /// Ends a struct, and gives a way to read each of its tagged fields.
    pub fn tags(&mut self) -> Option<impl Fn(usize) -> Option<Reader<'a>> + use<'a>> {
        let field = |reader: &mut Self| {
            let (tag, length) = (reader.varint()?, reader.varint()?);
            Some((tag, reader.rest.split_off(..length)?))
        };
        let fields: Option<Vec<_>> = (0..self.varint()?).map(|_| field(self)).collect();
        let (fields, is_flexible) = (fields?, true);
        Some(move |wanted| {
            let &(_, rest) = fields.iter().find(|(tag, _)| *tag == wanted)?;
            Some(Reader { rest, is_flexible })
        })
    }

    /// Ends a struct whose tagged fields are of no interest, and gives `value`.
    pub fn end<T>(&mut self, value: T) -> Option<T> {
        self.tags().map(|_| value)
    }

    fn length(&mut self) -> Option<usize> {
        match self.is_flexible {
            true => Some(self.varint()?.saturating_sub(1)),
            false => Some(self.i32()?.max(0) as usize),
        }
    }

    fn varint(&mut self) -> Option<usize> {
        let mut value = 0;
        for shift in (0..32).step_by(7) {
            let byte = self.rest.try_get_u8().ok()?;
            value |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }
}
