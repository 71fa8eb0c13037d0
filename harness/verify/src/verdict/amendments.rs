//! Changes to a report whose hooks have been judged.

use itertools::Itertools;

use super::text::counted;
use super::{Report, Status};

impl Report {
    /// Adds the verdict on the outputs in the array `tensor` to that on the hooks before them.
    pub(crate) fn add_outputs(&mut self, tensor: &str, outputs: Report) {
        outputs.failure_details.into_iter().for_each(|it| self.blame(it));
        for result in outputs.hooks {
            match self.hooks.iter_mut().find(|it| it.hook == result.hook) {
                Some(own) if result.status == Status::Fail => *own = result,
                Some(_) => {}
                None => self.hooks.push(result),
            }
        }
        self.notes.extend(outputs.notes.iter().map(|note| format!("for `{tensor}`, {note}")));
        // The outputs follow from every operation.
        let stops_short = ["reach no hook that was judged", "that could be compared is"];
        self.unchecked.retain(|it| !stops_short.iter().any(|words| it.contains(words)));
        let new = outputs.unchecked.into_iter().filter(|it| !self.unchecked.contains(it));
        self.leave_unchecked(new.collect_vec());
    }

    /// Withdraws the verdict on some hooks.
    #[doc(hidden)]
    pub fn pardon(&mut self, is_pardoned: impl Fn(&str) -> bool) {
        let failures = std::mem::take(&mut self.failure_details);
        (self.verdict, self.first_failure, self.failures) = (Status::Pass, None, Vec::new());
        for failure in failures {
            // Other tokens, for one, are no hook's failure.
            let is_hook = self.hooks.iter().any(|it| it.hook == failure.hook);
            if !(is_hook && is_pardoned(&failure.hook)) {
                self.blame(failure);
            }
        }
        let pardoned = self.hooks.iter_mut().filter(|it| is_pardoned(&it.hook));
        let names = pardoned.map(|it| {
            (it.status, it.reference) = (Status::Unjudged, None);
            it.hook.clone()
        });
        let names = names.collect_vec();
        self.leave_unchecked(names.first().map(|first| {
            format!(
                "{}, such as {first}, served as inputs but went unjudged, as asked",
                counted(names.len(), "ignored hook")
            )
        }));
    }
}
