//! Downloads one file, going on from where an earlier try stopped, and checks it.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::ProgressBar;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::client::{Client, header};
use crate::console;
use crate::storage::is_hex;

/// Tries in a row that may get no further.
const TRIES: usize = 3;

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
        let first = client.send(client.head(&url_path).config().max_redirects(0).build())?;
        let is_final =
            !first.status().is_redirection() || header(&first, "x-linked-size").is_some();
        let commit = header(&first, "x-repo-commit").map(str::to_owned);
        let linked = header(&first, "x-linked-etag").map(str::to_owned);
        let last = if is_final { first } else { client.send(client.head(&url_path))? };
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
    pub fn store(&self, name: &str, blob: &Path) -> Result<()> {
        let partial = blob.with_extension("incomplete");
        let file = File::options().read(true).append(true).create(true).open(&partial);
        let mut file = file.with_context(|| partial.display().to_string())?;
        let (bar, mut kept) = (console::byte_progress(name), file.metadata()?.len());
        bar.set_length(self.size.unwrap_or(0));
        if bar.is_hidden() {
            let verb = if kept > 0 { "resuming" } else { "fetching" };
            let size = console::size(self.size.unwrap_or(0) as usize);
            console::note(format_args!("{verb} {} ({size})", console::printable(name)));
        }
        loop {
            self.complete(&mut file, &bar)?;
            if self.is_right(&mut file)? {
                file.sync_all()?;
                return Ok(std::fs::rename(&partial, blob)?);
            }
            file.set_len(0)?;
            // If an earlier part was kept, that may be the damaged one.
            if std::mem::take(&mut kept) == 0 {
                std::fs::remove_file(&partial)?;
                bail!(
                    "what arrived does not have the size and checksum that the hub lists; try again"
                );
            }
        }
    }

    fn complete(&self, file: &mut File, bar: &ProgressBar) -> Result<()> {
        let (mut furthest, mut failures, mut resumes) = (0, 0, true);
        while self.size.is_none_or(|size| file.metadata().is_ok_and(|it| it.len() < size)) {
            let outcome = self.append(file, bar, &mut resumes);
            let len = file.metadata()?.len();
            failures = if len > furthest { 0 } else { failures + 1 };
            furthest = furthest.max(len);
            match outcome {
                Ok(()) if self.size.is_none() => break,
                outcome if failures == TRIES => {
                    let cause = outcome.err().unwrap_or(anyhow!("the server sent no more"));
                    let done = console::size(len as usize);
                    bail!(
                        "the download stopped at {done} ({cause:#}); run the command again to resume"
                    );
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// A request ends after a while, which shows up a stalled line, unless the server cannot resume.
    fn append(&self, file: &mut File, bar: &ProgressBar, resumes: &mut bool) -> Result<()> {
        let (mut request, mut start) = (self.client.get(&self.url_path), file.metadata()?.len());
        if !*resumes {
            request = request.config().timeout_recv_body(None).build();
        } else if start > 0 {
            request = request.header("Range", format!("bytes={start}-"));
        }
        let response = self.client.send(request)?;
        if response.status() != 206 && start > 0 {
            file.set_len(0)?;
            (start, *resumes) = (0, false);
        }
        bar.set_position(start);
        let most = self.size.map_or(u64::MAX, |size| size - start);
        io::copy(&mut bar.wrap_read(response.into_body().into_reader().take(most)), file)?;
        Ok(())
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
    let (mut hasher, mut piece) = (D::new_with_prefix(prefix), vec![0; 1 << 18]);
    file.rewind()?;
    while let count @ 1.. = file.read(&mut piece)? {
        hasher.update(&piece[..count]);
    }
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
