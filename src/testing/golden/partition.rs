//! The bytes of what a partition stores and sends. A test here fails when a stored type changes,
//! and the cure is a new version of that type, never new bytes for an old one.

use futures_lite::future::block_on;

use crate::partition::entry;
use crate::storage::{Frame, FrameHeader};
use crate::testing::fuzz::{disk, in_memory, stored};

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Compares with the lines of the file of this name in `tests/stored/golden`.
fn expect(name: &str, lines: impl IntoIterator<Item = String>) {
    let path = format!("{}/tests/stored/golden/{name}", env!("CARGO_MANIFEST_DIR"));
    let (known, lines) = (std::fs::read_to_string(path), Vec::from_iter(lines));
    assert_eq!(known.unwrap_or_default().trim(), lines.join("\n"), "{name}");
}

fn line_of(frame: &Frame) -> String {
    format!("{} {}", hex(&frame.header.encode(0)), hex(&frame.head))
}

/// The CRC of each file of the key index, and the checkpoint, of a log with these frames.
fn saved(frames: &[Frame]) -> Vec<String> {
    let segment = disk::segment_file(&in_memory::encoded(frames), usize::MAX);
    let files = [(in_memory::path(in_memory::SEGMENT), segment)];
    let disk = disk::MemoryDisk::holding(files.into());
    block_on(async {
        let partition = in_memory::open(&disk).await.unwrap();
        partition.save().await.unwrap();
    });
    let files = disk.files().into_iter().filter_map(|(path, content)| {
        match path.file_name()?.to_str()? {
            "checkpoint" => Some(hex(&disk::checkpoint_content(&content))),
            name if name.ends_with(".keys") => Some(format!("{:08x}", crc32c::crc32c(&content))),
            _ => None,
        }
    });
    files.collect()
}

#[test]
fn entries_keep_their_bytes() {
    let mut frames = stored::sample_frames();
    frames.push(entry::lost_frame(FrameHeader::default()));
    expect("entries-1", frames.iter().map(line_of));
}

#[test]
fn a_checkpoint_and_its_key_index_keep_their_bytes() {
    let frames = stored::sample_frames();
    expect(
        "checkpoint-1",
        [saved(&frames[..9]), saved(&frames)].concat(),
    );
}

#[test]
fn entries_and_a_checkpoint_of_the_second_format_keep_their_bytes() {
    let frames = stored::second_format_frames();
    expect("entries-2", frames.iter().map(line_of));
    expect("checkpoint-2", saved(&frames));
}
