//! Reads standard input on a thread of its own, so that what has arrived can be sent at once.

use std::io::{self, BufRead, Read};
use std::sync::mpsc::{Receiver, sync_channel};

use anyhow::{Context, Result, ensure};

/// No broker takes a larger record.
const MAX_LINE_BYTES: u64 = 128 << 20;
const CHUNK_BYTES: usize = 512 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A line's number, from 1, and its bytes.
pub type Line = (usize, Vec<u8>);

/// The lines that are not empty, in chunks: as many as had arrived, up to a limit.
pub fn chunks() -> Receiver<Result<Vec<Line>>> {
    let (sender, receiver) = sync_channel(1);
    std::thread::spawn(move || {
        let mut input = io::BufReader::with_capacity(CHUNK_BYTES, io::stdin().lock());
        let mut number = 0;
        while let Some(chunk) = read_chunk(&mut input, &mut number).transpose() {
            if sender.send(chunk).is_err() {
                break;
            }
        }
    });
    receiver
}

/// `None` at the end.
fn read_chunk(
    input: &mut io::BufReader<impl Read>,
    number: &mut usize,
) -> Result<Option<Vec<Line>>> {
    let mut lines = Vec::new();
    while lines.is_empty() || input.buffer().contains(&b'\n') {
        let mut line = Vec::new();
        let read = input.take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
        if read.context("cannot read standard input")? == 0 {
            return Ok(None);
        }
        *number += 1;
        ensure!(
            (line.len() as u64) < MAX_LINE_BYTES,
            "line {number} is over 128 MiB"
        );
        ensure!(
            *number > 1 || !matches!(line[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]),
            "the input is UTF-16; convert it with `iconv -f utf-16 -t utf-8`"
        );
        // Files that were joined have a mark at the start of each.
        if line.starts_with(BYTE_ORDER_MARK) {
            line.drain(..BYTE_ORDER_MARK.len());
        }
        line.pop_if(|last| *last == b'\n');
        line.pop_if(|last| *last == b'\r');
        if !line.is_empty() {
            lines.push((*number, line));
        }
    }
    Ok(Some(lines))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(input: &[u8]) -> Result<Vec<Line>> {
        let (mut input, mut number) = (io::BufReader::new(input), 0);
        let chunks = std::iter::from_fn(|| read_chunk(&mut input, &mut number).transpose());
        Ok(chunks.collect::<Result<Vec<_>>>()?.concat())
    }

    #[test]
    fn lines_are_the_same_however_they_were_saved() {
        for saved in ["a\n\n b\n", "\u{feff}a\r\n\r\n b", "a\n\n b\n\n\n"] {
            let expected = [(1, b"a".to_vec()), (3, b" b".to_vec())];
            assert_eq!(lines(saved.as_bytes()).unwrap(), expected);
        }
        assert!(
            lines(b"\xff\xfea\0")
                .unwrap_err()
                .to_string()
                .contains("UTF-16")
        );
    }
}
