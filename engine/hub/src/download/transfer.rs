//! Downloads one file, going on from where an earlier try stopped, and checks it.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use sha1::Sha1;
use sha2::{Digest, Sha256};
use tokscope_base::text::printable;
use tokscope_engine::internal::Bytes;

use super::client::{Client, header};
use super::screening;
use crate::events::{Event, Progress};
use crate::files::{is_hex, size};

/// Tries in a row that may get no further.
const TRIES: usize = 3;
/// A header is looked for in this many bytes, and then in twice as many.
const FIRST_LOOK: u64 = 64 << 10;

/// How much of a file to fetch.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    /// What has arrived is kept, to be resumed.
    Header,
    Whole,
}

/// A file that is arriving.
struct Partial<'a> {
    name: &'a str,
    path: PathBuf,
    file: File,
    extent: Extent,
    is_screened: bool,
    /// False once the server has ignored a range.
    resumes: bool,
    /// `None` while only the header is fetched.
    progress: Option<Progress<'a>>,
    /// The whole file's size, or 0 if that is unknown.
    total: u64,
}

/// Appends to the file, and reports how long it has become.
impl Write for Partial<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.file.write(bytes)?;
        if let Some(progress) = &self.progress {
            progress.set(self.len()?, self.total);
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Partial<'_> {
    fn len(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    /// Nothing is kept of a file that is refused.
    fn screen(&mut self) -> Result<()> {
        if !self.is_screened && self.len()? > 0 {
            let screened = screening::screen(self.name, &Bytes::map_file(&self.file)?);
            self.is_screened = screened.inspect_err(|_| drop(std::fs::remove_file(&self.path)))?;
        }
        Ok(())
    }

    fn has_enough(&self) -> bool {
        self.extent == Extent::Header && self.is_screened
    }

    /// The inner error is the connection's or the disk's, and worth another try.
    fn receive(&mut self, mut body: impl Read) -> Result<io::Result<()>> {
        while !self.has_enough() {
            let step = if self.is_screened { u64::MAX } else { self.len()?.max(FIRST_LOOK) };
            let copied = io::copy(&mut body.by_ref().take(step), self);
            self.screen()?;
            if !copied.as_ref().is_ok_and(|&count| count == step) {
                return Ok(copied.map(drop));
            }
        }
        Ok(Ok(()))
    }
}

pub struct Transfer<'a> {
    client: &'a Client,
    url_path: String,
    /// The hub's name for the contents: their SHA-256, or for a small file git's SHA-1.
    pub tag: String,
    pub commit: Option<String>,
    size: Option<u64>,
}

impl<'a> Transfer<'a> {
    pub fn look_up(client: &'a Client, url_path: String, sha256: Option<&str>) -> Result<Self> {
        // The hub describes a large file in the answer that sends us to another host.
        let first = client.send(|| client.head(&url_path).config().max_redirects(0).build())?;
        let is_final =
            !first.status().is_redirection() || header(&first, "x-linked-size").is_some();
        let commit = header(&first, "x-repo-commit").map(str::to_owned);
        let linked = header(&first, "x-linked-etag").map(str::to_owned);
        let last = if is_final { first } else { client.send(|| client.head(&url_path))? };
        let tag = sha256.or(linked.as_deref()).or(header(&last, "etag")).unwrap_or_default();
        let tag = tag.trim_start_matches("W/").trim_matches('"').to_owned();
        let is_name = tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        ensure!(
            is_name && (1..=128).contains(&tag.len()),
            "the server gave {tag:?} as the file's hash; check that HF_ENDPOINT is a hub"
        );
        let size = header(&last, "x-linked-size").or(header(&last, "content-length"));
        Ok(Self { client, url_path, tag, commit, size: size.and_then(|size| size.parse().ok()) })
    }

    /// `blob` appears only when it is whole and right.
    pub fn store(&self, name: &str, blob: &Path, extent: Extent) -> Result<()> {
        let path = blob.with_extension("incomplete");
        let file = File::options().read(true).append(true).create(true).open(&path);
        let file = file.with_context(|| path.display().to_string())?;
        let mut kept = file.metadata()?.len();
        let total = self.size.unwrap_or(0);
        let started = Event::Downloading { file: &printable(name), resumed: kept, total };
        let progress = (extent == Extent::Whole).then(|| self.client.events.start(started));
        let partial = &mut Partial {
            name,
            path,
            file,
            extent,
            is_screened: false,
            resumes: true,
            progress,
            total,
        };
        partial.screen()?;
        loop {
            self.complete(partial)?;
            if extent == Extent::Header {
                return Ok(());
            }
            if self.is_right(&mut partial.file)? {
                partial.file.sync_all()?;
                return Ok(std::fs::rename(&partial.path, blob)?);
            }
            partial.file.set_len(0)?;
            partial.is_screened = false;
            // If an earlier part was kept, that may be the damaged one.
            if std::mem::take(&mut kept) == 0 {
                std::fs::remove_file(&partial.path)?;
                bail!(
                    "what arrived does not have the size and checksum that the hub lists; try again"
                );
            }
        }
    }

    fn complete(&self, partial: &mut Partial<'_>) -> Result<()> {
        let mut furthest = 0;
        let mut failures = 0;
        while !partial.has_enough() && partial.len()? < self.size.unwrap_or(u64::MAX) {
            let outcome = self.append(partial)?;
            let len = partial.len()?;
            failures = if len > furthest { 0 } else { failures + 1 };
            furthest = furthest.max(len);
            match outcome {
                Ok(()) if self.size.is_none() => break,
                outcome if failures == TRIES => {
                    let cause = outcome.err().unwrap_or(anyhow!("the server sent no more"));
                    let done = size(len as usize);
                    bail!("the download stopped at {done} ({cause:#}); try again to resume");
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// A request ends after a while, which shows up a stalled line, unless the server cannot resume.
    /// The inner error is worth another try; the outer one is a refusal, the hub's or ours.
    fn append(&self, partial: &mut Partial<'_>) -> Result<Result<()>> {
        let mut start = partial.len()?;
        let response = self.client.send(|| match self.client.get(&self.url_path) {
            request if !partial.resumes => request.config().timeout_recv_body(None).build(),
            request if start > 0 => request.header("Range", format!("bytes={start}-")),
            request => request,
        });
        let response = match response {
            Err(cause) if cause.is::<ureq::Error>() => return Ok(Err(cause)),
            answered => answered?,
        };
        if response.status() != 206 && start > 0 {
            partial.file.set_len(0)?;
            start = 0;
            partial.resumes = false;
        }
        let most = self.size.map_or(u64::MAX, |size| size - start);
        Ok(partial.receive(response.into_body().into_reader().take(most))?.map_err(Into::into))
    }

    fn is_right(&self, file: &mut File) -> Result<bool> {
        let len = file.metadata()?.len();
        let is = |hash: String| hash.eq_ignore_ascii_case(&self.tag);
        Ok(match &self.tag {
            _ if self.size.is_some_and(|size| size != len) => false,
            tag if is_hex(tag, 64) => is(hash::<Sha256>("", file)?),
            // Some mirrors leave git's prefix out.
            tag if is_hex(tag, 40) => {
                is(hash::<Sha1>(&format!("blob {len}\0"), file)?) || is(hash::<Sha1>("", file)?)
            }
            _ => true,
        })
    }
}

fn hash<D: Digest>(prefix: &str, file: &mut File) -> io::Result<String> {
    let mut hasher = D::new_with_prefix(prefix);
    let mut piece = vec![0; 1 << 18];
    file.rewind()?;
    while let count @ 1.. = file.read(&mut piece)? {
        hasher.update(&piece[..count]);
    }
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
