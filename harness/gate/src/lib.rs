//! Lets `tokscope gate` time a program's kernels and compare their outputs.
//!
//! Name a program like this one as `program` in `gate.toml`:
//!
//! ```no_run
#![doc = include_str!("../examples/vectors.rs")]
//! ```

pub mod protocol;

use std::hint::black_box;
use std::io::{self, BufRead, Write};
use std::time::Instant;

use protocol::{Ask, COMMAND, CaseInfo, Catalogue, Timed, VERSION};

/// Runs a kernel so many times, and leaves its output in the list.
type Runs<'a> = Box<dyn FnMut(u64, &mut Vec<f32>) + 'a>;

/// A kernel with its inputs.
pub struct Case<'a> {
    info: CaseInfo,
    prepare: Box<dyn Fn() -> Runs<'a> + 'a>,
}

impl<'a> Case<'a> {
    /// `prepare` makes the inputs, untimed, and returns the closure to time. That closure's result
    /// is kept from the optimiser, but not compared.
    pub fn new<T, Run>(name: impl Into<String>, prepare: impl Fn() -> Run + 'a) -> Self
    where
        Run: FnMut() -> T + 'a,
    {
        Self::with_output(name, 0.0, move || {
            let mut run = prepare();
            move |_| drop(black_box(run()))
        })
    }

    /// The same, for a closure that writes its result into a list, which starts empty and is kept
    /// between runs. The gate fails the case if the first run's result moves by more than
    /// `tolerance` of its length.
    pub fn with_output<Run>(
        name: impl Into<String>,
        tolerance: f64,
        prepare: impl Fn() -> Run + 'a,
    ) -> Self
    where
        Run: FnMut(&mut Vec<f32>) + 'a,
    {
        let prepare = move || -> Runs<'a> {
            let mut run = prepare();
            Box::new(move |times, out| (0..times).for_each(|_| run(black_box(out))))
        };
        let info = CaseInfo { name: name.into(), threaded: false, tolerance };
        Self { info, prepare: Box::new(prepare) }
    }

    /// Marks a case that uses several threads, so that the gate does not hold it on one core.
    #[must_use]
    pub fn threaded(mut self) -> Self {
        self.info.threaded = true;
        self
    }
}

/// Answers the gate on standard input and output, until it is done. The report names each case
/// `SET/NAME`. Nothing else may write to standard output.
pub fn serve(set: &str, cases: &[Case<'_>]) -> io::Result<()> {
    if std::env::args_os().next_back().is_none_or(|last| last != COMMAND) {
        return Err(io::Error::other("this program is for `tokscope gate` to run"));
    }
    converse(set, cases, io::stdin().lock(), io::stdout())
}

fn converse(
    set: &str,
    cases: &[Case<'_>],
    input: impl BufRead,
    mut output: impl Write,
) -> io::Result<()> {
    let mut answer = |line: String| writeln!(output, "{line}").and_then(|()| output.flush());
    let mut lines = input.lines();
    let _setup = lines.next().transpose()?;
    answer(serde_json::to_string(&Catalogue {
        protocol: VERSION,
        commit: None,
        adapter: None,
        sets: vec![set.into()],
        cases: cases.iter().map(|case| case.info.clone()).collect(),
    })?)?;

    let mut prepared = None;
    let mut values = Vec::new();
    for line in lines {
        match serde_json::from_str(&line?)? {
            Ask::Prepare { case: name, output, .. } => {
                let case = cases.iter().find(|case| case.info.name == name);
                let case = case.ok_or_else(|| io::Error::other(format!("no case is {name}")))?;
                // The last case's inputs go first, since they may be large.
                drop(prepared.take());
                values.clear();
                prepared.insert((case.prepare)())(1, &mut values);
                answer(serde_json::to_string(if output { &values[..] } else { &[] })?)?;
            }
            Ask::Time { warm, times, position } => {
                let runs = prepared.as_mut().ok_or(io::Error::other("no case is prepared"))?;
                runs(warm, &mut values);
                let started = Instant::now();
                sampled_runs(runs, times, &mut values);
                let nanoseconds = started.elapsed().as_nanos() as u64;
                answer(serde_json::to_string(&Timed { nanoseconds, position })?)?;
            }
        }
    }
    Ok(())
}

/// Callgrind counts inside the function of this name.
#[inline(never)]
fn sampled_runs(runs: &mut Runs<'_>, times: u64, values: &mut Vec<f32>) {
    runs(times, values);
    // Not a tail call, which callgrind would not see the end of.
    black_box(values);
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_case_is_prepared_and_run_as_often_as_asked() {
        let runs = Cell::new(0);
        let cases = [
            Case::new("count", || || runs.set(runs.get() + 1)).threaded(),
            Case::with_output("a \"b\"", 0.5, || |out| *out = vec![1.5, f32::NAN]),
        ];
        let asks = r#"{"protocol":1}
            {"prepare":{"set":"s","case":"a \"b\"","output":true}}
            {"prepare":{"set":"s","case":"count","output":true}}
            {"time":{"warm":2,"times":7,"position":3}}
            {"prepare":{"set":"s","case":"other","output":true}}"#;
        let mut answers = Vec::new();
        let error = converse("s", &cases, asks.as_bytes(), &mut answers).unwrap_err();
        assert_eq!(error.to_string(), "no case is other");
        let answers: Vec<_> = str::from_utf8(&answers).unwrap().lines().collect();
        assert!(answers[0].contains(r#"{"name":"count","threaded":true,"tolerance":0.0}"#));
        assert_eq!(answers[1..3], ["[1.5,null]", "[]"]);
        assert!(answers[3].ends_with(r#","position":3}"#));
        assert_eq!(runs.get(), 10);
    }
}
