//! What a report says of the arrays behind its hooks.

use itertools::Itertools;
use serde::Serialize;
use tokscope_base::text::printable;
use tokscope_trace::Trace;

use super::kinds::role_of;
use super::text::counted;
use super::{Check, Report};

/// Why an array is taken for a hook, from the strongest reason down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    /// Equal up to rounding.
    Values,
    /// Later arrays follow from it.
    Effect,
    /// Named like the hook, or like the hook's arrays in other layers.
    Name,
    Likeness,
    /// It is as wide as the vocabulary.
    Shape,
}

/// One hook of a dump whose names were matched by values.
#[derive(Clone, Debug, Serialize)]
pub struct Match {
    pub hook: String,
    pub tensor: String,
    /// Such as `.transpose(1, 0, 2)`; empty if the array is read as it is.
    pub view: String,
    pub basis: Basis,
    /// Other arrays with the same values.
    pub copies: Vec<String>,
}

/// A line for each kind of hook, which shows its first layer.
pub(super) fn describe(matches: &[Match]) -> String {
    let by_role = matches.iter().into_group_map_by(|it| role_of(&it.hook).0);
    let firsts = matches.iter().unique_by(|it| role_of(&it.hook).0).collect_vec();
    let width = firsts.iter().map(|it| it.hook.len()).max().unwrap_or(0);
    let line = |first: &&Match| {
        let all = &by_role[&role_of(&first.hook).0];
        let mut remarks = Vec::from_iter((all.len() > 1).then(|| format!("{} layers", all.len())));
        for (basis, words) in [
            (Basis::Effect, "by its effect"),
            (Basis::Name, "by its name"),
            (Basis::Likeness, "by likeness"),
            (Basis::Shape, "by its shape"),
        ] {
            match all.iter().filter(|it| it.basis == basis).count() {
                0 => {}
                count if count == all.len() => remarks.push(format!("placed {words}")),
                count => remarks.push(format!("{count} placed {words}")),
            }
        }
        // A copy that is no other hook is only another name for this one.
        let mut rivals =
            first.copies.iter().filter(|copy| matches.iter().any(|it| it.tensor == **copy));
        remarks.extend(rivals.next().map(|it| format!("ambiguous: {it:.80} is a copy")));
        let remarks =
            if remarks.is_empty() { String::new() } else { format!("  ({})", remarks.join("; ")) };
        printable(&format!(
            "  {:width$} = {:.120}{}{remarks}",
            first.hook, first.tensor, first.view
        ))
    };
    format!("Names, matched by values:\n{}\n", firsts.iter().map(line).join("\n"))
}

impl Report {
    /// Gives each failure the name of its array, and says which arrays lack rows.
    pub(crate) fn name_tensors(&mut self, trace: &Trace) {
        for failure in self.first_failure.iter_mut().chain(&mut self.failure_details) {
            if trace.has(&failure.hook) && failure.check != Some(Check::Kernel) {
                failure.tensor =
                    Some(trace.origins.get(&failure.hook).unwrap_or(&failure.hook).clone());
            }
        }
        let tails =
            trace.tables().iter().filter(|(_, table)| table.first_recorded > 0).collect_vec();
        if let Some((hook, table)) = tails.first() {
            let others = match tails.len() - 1 {
                0 => String::new(),
                count => format!(" and {}", counted(count, "later hook")),
            };
            let rows = counted(table.rows() - table.first_recorded, "token");
            self.notes.push(format!("at {hook}{others}, only the last {rows} can be judged"));
        }
    }
}
