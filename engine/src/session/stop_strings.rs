//! Ends a stream of text at a stop string, no part of which is ever given out.

pub(super) struct StopStrings {
    stops: Vec<String>,
    /// Text that may be the start of one.
    held: String,
}

impl StopStrings {
    pub fn new(stops: &[String]) -> Self {
        Self { stops: stops.into(), held: String::new() }
    }

    /// The text that is now safe to give out, and whether a stop string follows it.
    pub fn push(&mut self, text: &str) -> (String, bool) {
        self.held.push_str(text);
        if let Some(start) = self.stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            self.held.truncate(start);
            return (std::mem::take(&mut self.held), true);
        }
        let may_stop =
            |start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[*start..]));
        let safe = self.held.char_indices().map(|(start, _)| start).find(may_stop);
        (self.held.drain(..safe.unwrap_or(self.held.len())).collect(), false)
    }

    pub fn held(&self) -> &str {
        &self.held
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_cut_at_the_first_stop_however_it_arrives() {
        let stops = ["東京x".to_owned(), "aab".to_owned()];
        for (text, expected) in
            [("xaaab東京x", "xa"), ("é東東京xaab", "é東"), ("東京 aa", "東京 aa")]
        {
            for len in 1..5 {
                let (mut filter, mut given) = (StopStrings::new(&stops), String::new());
                let is_stopped = text.chars().collect::<Vec<_>>().chunks(len).any(|piece| {
                    let (safe, is_stopped) = filter.push(&String::from_iter(piece));
                    given += &safe;
                    is_stopped
                });
                assert_eq!(
                    (given + filter.held(), is_stopped),
                    (expected.into(), expected != text)
                );
            }
        }
    }
}
