//! Runs a template, which may be a stranger's, in bounded stack, memory and time.
//!
//! The library's fuel counts steps, but not how deep a value is, nor how large it is when it holds
//! the same list many times. So the source is checked before it is parsed, and the compiled
//! template gets checks around each instruction that builds or reads a whole value.

mod budget;
mod growth;
mod instrument;
mod source;

use std::sync::{Arc, Mutex};

use minijinja::machinery::{self, CodeGenerator};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};

use budget::Budget;

/// Steps, of which the checks take most. Real templates take a thousand or two for each message.
const FUEL: u64 = 3_000_000;
const FUEL_PER_MESSAGE: u64 = 20_000;
const MOST_FUEL: u64 = 32_000_000;
/// Enough for the deepest template and value that are allowed, even in a debug build.
pub(super) const STACK_BYTES: usize = 64 << 20;
const NAME: &str = "the template";

/// It needs a stack of [`STACK_BYTES`].
pub(super) fn render(
    mut environment: Environment<'_>,
    source: &str,
    context: Value,
    messages: usize,
) -> Result<String, Error> {
    let budget = Budget::for_input(&context)?;
    let fuel = FUEL + FUEL_PER_MESSAGE * messages as u64 + budget.input_bytes as u64 / 2;
    environment.set_fuel(Some(fuel.min(MOST_FUEL)));
    environment.set_recursion_limit(200);
    // Jinja has none of these, and the checks do not know them.
    environment.remove_filter("chain");
    environment.remove_filter("zip");
    environment.remove_global("debug");
    let budget = Arc::new(Mutex::new(budget));
    environment.add_filter(
        instrument::CHECK,
        move |state: &State<'_, '_>, values: &Value, check: &Value| {
            let mut budget = budget.lock().expect("a panic ends the rendering");
            instrument::run_check(&mut budget, state, values, check)
        },
    );

    let source = source::checked(source, environment.syntax())?;
    let mut generator = CodeGenerator::new(NAME, &source);
    generator.compile_stmt(&machinery::parse(&source, NAME, environment.syntax().clone())?);
    let (main, mut blocks) = generator.finish();
    let main = instrument::with_checks(&main);
    blocks.values_mut().for_each(|block| *block = instrument::with_checks(block));

    let mut text = String::new();
    let mut output = machinery::make_string_output(&mut text);
    machinery::eval(&environment, &main, context, &blocks, &mut output, AutoEscape::None)?;
    Ok(text)
}

fn over_limit(problem: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem.into())
}
