//! One value under a magic, a format version and a CRC: the shape of every file but a segment's frames.

use std::path::Path;

use bytes::{Buf, BufMut};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Access, Aligned, Context, File, StorageError, Store};

pub const FORMAT_VERSION: u32 = 1;
/// The magic, the version, the CRC and the length.
pub const HEADER_SIZE: usize = 24;
const WRITE_SIZE: usize = 1 << 20;

pub type Magic = &'static [u8; 8];

/// Appends a value in the encoding that all stored values have.
pub fn serialize(value: &(impl Serialize + ?Sized), out: Vec<u8>) -> Vec<u8> {
    // Writing to memory fails only for types that we do not store, such as a sequence of unknown length.
    postcard::to_extend(value, out).expect("a storable value")
}

pub fn encode(magic: Magic, value: &impl Serialize) -> Vec<u8> {
    let mut bytes = serialize(value, vec![0; HEADER_SIZE]);
    let (mut header, content) = bytes.split_at_mut(HEADER_SIZE);
    header.put_slice(magic);
    header.put_u32_le(FORMAT_VERSION);
    header.put_u32_le(crc32c::crc32c_append(FORMAT_VERSION, content));
    header.put_u64_le(content.len() as u64);
    bytes
}

/// Reads the value at the front of `bytes`, which came from `path`.
pub fn decode<T: DeserializeOwned>(
    magic: Magic,
    bytes: &[u8],
    path: &Path,
) -> Result<T, StorageError> {
    let damaged = |cause| StorageError::damaged(path, 0, cause);
    let rest = bytes
        .strip_prefix(magic)
        .filter(|_| bytes.len() >= HEADER_SIZE);
    let mut rest = rest.ok_or_else(|| damaged("its magic is wrong"))?;
    let (version, crc, length) = (rest.get_u32_le(), rest.get_u32_le(), rest.get_u64_le());
    let content = rest.get(..length as usize);
    let content = content.filter(|content| crc32c::crc32c_append(version, content) == crc);
    let content = content.ok_or_else(|| damaged("its CRC does not match"))?;
    if version != FORMAT_VERSION {
        let path = path.to_owned();
        return Err(StorageError::TooNew { path, version });
    }
    postcard::from_bytes(content).map_err(|_| damaged("its content cannot be read"))
}

/// The size of the blob that [`decode`] has found at the front of `bytes`.
pub fn size_of_decoded(bytes: &[u8]) -> usize {
    HEADER_SIZE + (&bytes[16..]).get_u64_le() as usize
}

pub async fn read<T: DeserializeOwned>(
    store: &Store,
    magic: Magic,
    path: &Path,
) -> Result<T, StorageError> {
    let file = store.open(path, Access::Read).await?;
    let size = file.size().await.on("measure", path)?;
    let bytes = file.read(0, size as usize).await.on("read", path)?;
    decode(magic, &bytes, path)
}

/// Writes a file in place, so a crash may leave it partly written.
pub async fn write(store: &Store, path: &Path, bytes: &[u8]) -> Result<(), StorageError> {
    let file = store.open(path, Access::Create).await?;
    write_at(&*file, 0, bytes).await.on("write", path)
}

/// Replaces a file durably. After a crash it is either the old or the new.
pub async fn replace(store: &Store, path: &Path, bytes: &[u8]) -> Result<(), StorageError> {
    let draft = path.with_extension("new");
    write(store, &draft, bytes).await?;
    store.disk.rename(&draft, path).await.on("rename", &draft)?;
    store.sync_dir(path.parent().unwrap_or(&store.root)).await
}

/// Writes any number of bytes at the start of a block, and pads the last with zeros.
pub async fn write_at(file: &dyn File, position: u64, bytes: &[u8]) -> std::io::Result<()> {
    for (n, part) in bytes.chunks(WRITE_SIZE).enumerate() {
        let position = position + (n * WRITE_SIZE) as u64;
        file.write(position, Aligned::of(part)).await?;
    }
    Ok(())
}
