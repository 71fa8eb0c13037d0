//! Results go to standard output; progress and warnings go to standard error.

use std::cell::RefCell;
use std::io::{ErrorKind, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
pub use tokscope_base::text::printable;
use tokscope_hub::Event;
use tokscope_hub::internal::environment_flag;
pub use tokscope_hub::internal::size;
use tokscope_quantize::{Phase, Progress};

/// Writes at once. Returns false if the reader has left, as `head` does, which is no error.
pub fn print(text: &str) -> Result<bool> {
    let mut out = std::io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(false),
        other => other.map(|()| true).context("cannot write to standard output"),
    }
}

pub fn print_line(text: impl std::fmt::Display) -> Result<()> {
    print(&format!("{text}\n")).map(drop)
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print_line(serde_json::to_string_pretty(value)?)
}

pub fn note(text: impl std::fmt::Display) {
    // There is nowhere left to report a failure of standard error.
    let _ = writeln!(std::io::stderr(), "{text}");
}

pub fn warn(text: impl std::fmt::Display) {
    note(format_args!("warning: {}", printable(&text.to_string())));
}

pub fn error(text: impl std::fmt::Display) {
    note(format_args!("error: {}", printable(&format!("{text:#}"))));
}

/// Shows what the naming of a model reports. A bar shows only on a terminal.
pub fn show_event(event: Event<'_>) {
    thread_local!(static BAR: RefCell<Option<ProgressBar>> = const { RefCell::new(None) });
    let byte_progress =
        |label: &str| progress(label, "{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
    match event {
        Event::Note(text) => note(text),
        Event::Warning(text) => warn(text),
        Event::Downloading { file, resumed, total } => {
            let bar = byte_progress(file);
            if environment_flag("HF_HUB_DISABLE_PROGRESS_BARS") {
                bar.set_draw_target(ProgressDrawTarget::hidden());
            }
            bar.set_length(total);
            if bar.is_hidden() {
                let verb = if resumed > 0 { "resuming" } else { "fetching" };
                note(format_args!("{verb} {file} ({})", size(total as usize)));
            }
            BAR.set(Some(bar));
        }
        Event::Quantizing(quant) => BAR.set(Some(byte_progress(&quant.to_string()))),
        Event::Progress { done, total } => BAR.with_borrow(|bar| {
            if let Some(bar) = bar {
                // Setting the length redraws at once, which a download should not wait for.
                if bar.length() != Some(total) {
                    bar.set_length(total);
                }
                bar.set_position(done);
            }
        }),
        Event::Finished => BAR.set(None),
        _ => {}
    }
}

/// A bar for each phase of a quantizer's job. Without a terminal, a long phase gets a line.
pub fn show_phases() -> impl FnMut(Progress) {
    const STEPS: u64 = 10_000;
    let mut current: Option<(Phase, ProgressBar)> = None;
    move |Progress { phase, done, .. }| {
        current.take_if(|(shown, _)| *shown != phase);
        let (_, bar) = current.get_or_insert_with(|| {
            let label = match phase {
                Phase::Measuring => "measuring each tensor's cost",
                Phase::Collecting => "collecting activations",
                Phase::Calibrating => "calibrating",
                _ => "writing",
            };
            let bar = progress(label, "{msg} {wide_bar} {percent}% {elapsed}, {eta} left");
            if bar.is_hidden() && phase != Phase::Writing {
                note(label);
            }
            bar.set_length(STEPS);
            bar.enable_steady_tick(Duration::from_secs(1));
            (phase, bar)
        });
        bar.set_position((done * STEPS as f64) as u64);
    }
}

pub fn step_progress(label: &str, steps: usize) -> ProgressBar {
    let bar = progress(label, "{msg} {wide_bar} {pos}/{len} {eta}");
    bar.set_length(steps as u64);
    bar
}

pub fn progress(label: &str, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are fixed");
    let bar = ProgressBar::new(0).with_style(style).with_message(label.to_owned());
    bar.with_finish(indicatif::ProgressFinish::AndClear)
}

/// `word` as it must be typed in a shell.
pub fn shell_word(word: &str) -> String {
    let is_plain =
        !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "_-.,/:=@+".contains(c));
    if is_plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
