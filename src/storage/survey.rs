//! Checks every byte of a log that no broker has open, and reads on past damage.

use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;

use super::checkpoint::{self, Manifest};
use super::scan::Scanner;
use super::segment::{self, FIRST_FRAME, SegmentId};
use super::{Access, BLOCK, Context, File, StorageError, Store, StoredFrame, Summary, Tip, blob};
use crate::model::Offset;

pub struct Survey {
    pub(super) store: Rc<Store>,
    pub dir: PathBuf,
    pub(super) manifest: Manifest,
    pub(super) last_generation: u64,
    /// The state in the checkpoint, if that can be read.
    pub saved: Option<Vec<u8>>,
    /// The segments, in order.
    pub parts: Vec<Part>,
    pub damage: Vec<StorageError>,
    /// Offsets whose frames are in damaged or missing bytes.
    pub holes: Vec<Range<Offset>>,
    /// The furthest that the log is known to have come.
    pub tip: Tip,
    pub has_torn_tail: bool,
}

pub struct Part {
    id: SegmentId,
    pub path: PathBuf,
    salt: u32,
    /// The stretches of the file that hold sound frames.
    sound: Vec<Range<u64>>,
    /// Set if the checkpoint lists it as closed, and it is undamaged.
    pub intact: Option<Summary>,
}

impl Survey {
    /// Fails on an error of I/O or a later format. Damage is a finding.
    pub async fn take(store: Rc<Store>, dir: PathBuf) -> Result<Self, StorageError> {
        let names = store.list(&dir).await?;
        let files = names.iter().filter(|name| name.ends_with(".seg"));
        let mut files: Vec<_> = files.filter_map(|name| SegmentId::parse(name)).collect();
        // Of two that overlap, the later rewrite lacks only ended records.
        files.sort_by_key(|id| (id.first_index, std::cmp::Reverse(id.generation)));
        let mut survey = Self {
            last_generation: files.iter().map(|id| id.generation).max().unwrap_or(0),
            store,
            dir,
            manifest: Manifest::default(),
            saved: None,
            parts: Vec::new(),
            damage: Vec::new(),
            holes: Vec::new(),
            tip: Tip::default(),
            has_torn_tail: false,
        };
        match checkpoint::read(&survey.store, &survey.dir).await {
            Ok((manifest, state)) => {
                files.retain(|id| id.generation == 0 && id.first_index > manifest.tip.index);
                (survey.manifest, survey.saved) = (manifest, Some(state));
            }
            Err(error) if error.is_not_found() && survey.last_generation == 0 => {}
            Err(error) => survey.note(error)?,
        }
        let listed = survey.manifest.segments.clone();
        let is_open = survey.manifest.open_stretches.is_some();
        for (n, summary) in listed.iter().enumerate() {
            let may_grow = is_open && n + 1 == listed.len();
            survey.scan(summary.id, Some(*summary), may_grow).await?;
        }
        if survey.tip.index < survey.manifest.tip.index {
            survey.tip = survey.manifest.tip;
        }
        for id in files {
            survey.scan(id, None, true).await?;
        }
        Ok(survey)
    }

    fn note(&mut self, error: StorageError) -> Result<(), StorageError> {
        match error.missing_is_damage() {
            damage @ StorageError::Damaged { .. } => self.damage.push(damage),
            other => return Err(other),
        }
        Ok(())
    }

    async fn scan(
        &mut self,
        id: SegmentId,
        listed: Option<Summary>,
        may_grow: bool,
    ) -> Result<(), StorageError> {
        let damage_before = self.damage.len();
        let mut part = Part {
            id,
            path: self.dir.join(id.file_name()),
            salt: 0,
            sound: Vec::new(),
            intact: None,
        };
        if let Some(listed) = listed {
            self.tip.end_offset = self.tip.end_offset.max(listed.base_offset);
        }
        if let Err(error) = self.scan_file(&mut part, listed, may_grow).await {
            self.note(error)?;
        }
        if let Some(listed) = listed {
            let end = part.sound.last().map_or(0, |sound| sound.end);
            if end < listed.size_bytes {
                let cause = "its last frames are unreadable or missing";
                if self.damage.len() == damage_before || end > 0 {
                    self.note(StorageError::damaged(&part.path, end, cause))?;
                }
                self.holes.push(self.tip.end_offset..listed.end_offset);
                (self.tip.index, self.tip.end_offset) = (listed.last_index, listed.end_offset);
            }
        }
        part.intact = listed.filter(|_| !may_grow && self.damage.len() == damage_before);
        self.parts.push(part);
        Ok(())
    }

    async fn scan_file(
        &mut self,
        part: &mut Part,
        listed: Option<Summary>,
        may_grow: bool,
    ) -> Result<(), StorageError> {
        let path = &part.path;
        let file = self.store.open(path, Access::Read).await?;
        let start = file.read(0, BLOCK + 1).await.on("read", path)?;
        part.salt = match (blob::decode(segment::MAGIC, &start, path), listed) {
            (Ok(salt), _) => u32::from_le_bytes(salt),
            // A crash came between making the file and writing it.
            (Err(_), None) if start.len() <= BLOCK && start.iter().all(|&byte| byte == 0) => {
                return Ok(());
            }
            (Err(error), None) => return Err(error),
            (Err(error), Some(listed)) => self.note(error).map(|()| listed.salt)?,
        };
        let durable_bytes = listed.map_or(0, |listed| listed.size_bytes);
        let end = match may_grow {
            true => file.size().await.on("measure", path)?,
            false => durable_bytes,
        };
        let store = self.store.clone();
        let mut scanner = Scanner::new(&store, file.clone(), path, part.salt, FIRST_FRAME..end);
        let mut bad_from = None;
        loop {
            let from = scanner.rest.start;
            let Some(frames) = scanner.next().await? else {
                bad_from.get_or_insert(from);
                let rest = from..end;
                if from >= durable_bytes && !self.was_durable(&file, part, rest).await? {
                    return Ok(());
                }
                match scanner.skip_to_next_header(&(1..=u64::MAX)).await? {
                    Some(_) => continue,
                    None => return Ok(()),
                }
            };
            for frame in frames.headers() {
                // Only a sweep leaves gaps, and nothing is swept that a checkpoint does not list.
                let is_unswept =
                    listed.is_none() && (self.saved.is_some() || self.last_generation == 0);
                let is_gap = is_unswept && frame.index > self.tip.index.next();
                if let Some(at) = bad_from.take().or(is_gap.then_some(from)) {
                    let cause = "frames that were durable are unreadable or missing";
                    self.note(StorageError::damaged(path, at, cause))?;
                    self.holes.push(self.tip.end_offset..frame.base_offset);
                }
                if frame.index > self.tip.index {
                    self.tip = Tip::after(&frame);
                }
            }
            match part.sound.last_mut().filter(|sound| sound.end == from) {
                Some(sound) => sound.end = scanner.rest.start,
                None => part.sound.push(from..scanner.rest.start),
            }
        }
    }

    /// Whether a frame in `rest` shows that the one after the tip was durable, and so was not torn.
    async fn was_durable(
        &mut self,
        file: &Rc<dyn File>,
        part: &Part,
        rest: Range<u64>,
    ) -> Result<bool, StorageError> {
        let mut scanner = Scanner::new(
            &self.store,
            file.clone(),
            &part.path,
            part.salt,
            rest.start - 1..rest.end,
        );
        let mut has_frames = false;
        let indexes = match part.id.generation {
            // After a lost segment, the tip is far behind this file.
            0 => scanner.indexes_after(self.tip.index.max(part.id.first_index.previous())),
            _ => 1..=u64::MAX,
        };
        while let Some(later) = scanner.skip_to_next_header(&indexes).await? {
            has_frames = true;
            if later.durable_index > self.tip.index || self.tip.index < self.manifest.applied {
                return Ok(true);
            }
        }
        self.has_torn_tail = has_frames;
        Ok(false)
    }

    pub async fn each_frame<E: From<StorageError>>(
        &self,
        part: &Part,
        mut visit: impl AsyncFnMut(StoredFrame) -> Result<(), E>,
    ) -> Result<(), E> {
        for sound in &part.sound {
            let file = self.store.open(&part.path, Access::Read).await?;
            let mut scanner = Scanner::new(&self.store, file, &part.path, part.salt, sound.clone());
            while let Some(frames) = scanner.next().await? {
                for frame in frames {
                    visit(frame).await?;
                }
            }
        }
        Ok(())
    }
}
