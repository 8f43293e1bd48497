//! The one way in which a file from a user becomes text.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail, ensure};

/// Several times the largest bundle of authorities.
const MAX_BYTES: u64 = 4 << 20;

/// UTF-8, or UTF-16 with a byte-order mark. Every line ends in `\n`.
pub struct TextFile {
    text: String,
    is_malformed: bool,
}

impl TextFile {
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let mut file = File::open(path)?.take(MAX_BYTES + 1);
        file.read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_BYTES, "it is over 4 MiB");
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        Ok(Self { text, is_malformed })
    }

    /// For a file in which every character counts.
    pub fn exact(self) -> Result<String> {
        let is_bad = |it| it == '\0' || (self.is_malformed && it == char::REPLACEMENT_CHARACTER);
        match self.text.lines().position(|line| line.contains(is_bad)) {
            Some(at) => bail!("line {} is not UTF-8; save the file as UTF-8", at + 1),
            None => Ok(self.text),
        }
    }

    /// For a file in which only labels and comments can be other than ASCII.
    pub fn lossy(self) -> String {
        self.text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<TextFile> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes)?;
        TextFile::read(file.path())
    }

    #[test]
    fn text_is_the_same_however_it_was_saved() {
        let marked = "\u{feff}Zürich\r\nb\rc\n";
        let wide = |unit: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(unit).collect();
        for saved in [
            Vec::from(marked),
            wide(u16::to_le_bytes),
            wide(u16::to_be_bytes),
        ] {
            assert_eq!(read(&saved).unwrap().exact().unwrap(), "Zürich\nb\nc\n");
        }
    }

    #[test]
    fn another_encoding_is_not_guessed_at() {
        for saved in [&b"a\nZ\xfcrich"[..], b"\n\0a\0"] {
            let error = read(saved).unwrap().exact().unwrap_err().to_string();
            assert_eq!(error, "line 2 is not UTF-8; save the file as UTF-8");
        }
        assert_eq!(read(b"Z\xfcrich").unwrap().lossy(), "Z\u{fffd}rich");
        assert!(TextFile::read("/dev/zero".as_ref()).is_err());
    }
}
