//! Ends a stream of text at a stop string, no part of which is ever given out.

pub(super) struct StopStrings {
    stops: Vec<String>,
    /// Text that may be the start of a stop string.
    held: String,
    /// For each byte of `held`; false in a special token's name.
    is_shown: Vec<bool>,
}

impl StopStrings {
    pub fn new(stops: &[String]) -> Self {
        Self { stops: stops.into(), held: String::new(), is_shown: Vec::new() }
    }

    /// The text that is now safe to give out, and whether a stop string follows it.
    ///
    /// As in transformers, a special token's `name` can be or complete a stop string.
    pub fn push(&mut self, text: &str, name: &str) -> (String, bool) {
        for (part, is_shown) in [(text, true), (name, false)] {
            self.held.push_str(part);
            self.is_shown.resize(self.held.len(), is_shown);
        }
        let stop = self.stops.iter().filter_map(|stop| self.held.find(stop)).min();
        let may_stop =
            |start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[*start..]));
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        let safe = stop.or_else(|| starts.find(may_stop)).unwrap_or(self.held.len());
        let text = self.shown(safe);
        let done = if stop.is_some() { self.held.len() } else { safe };
        self.held.drain(..done);
        self.is_shown.drain(..done);
        (text, stop.is_some())
    }

    /// What is held back comes with the next text.
    pub fn clear(&mut self) {
        self.stops.clear();
    }

    pub fn held(&self) -> String {
        self.shown(self.held.len())
    }

    fn shown(&self, len: usize) -> String {
        let characters = self.held[..len].char_indices();
        characters.filter(|&(at, _)| self.is_shown[at]).map(|(_, character)| character).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_special_token_counts_as_its_name_and_is_never_shown() {
        let mut filter = StopStrings::new(&["b<x>c".into(), "ad".into()]);
        assert_eq!(filter.push("a", "<y>"), ("a".into(), false));
        assert_eq!(filter.push("db", "<x>"), ("d".into(), false));
        assert_eq!(filter.held(), "b");
        assert_eq!(filter.push("b", "<x>"), ("b".into(), false));
        assert_eq!(filter.push("c", ""), (String::new(), true));
    }

    #[test]
    fn text_is_cut_at_the_first_stop_however_it_arrives() {
        let stops = ["東京x".to_owned(), "aab".to_owned()];
        for (text, expected) in
            [("xaaab東京x", "xa"), ("é東東京xaab", "é東"), ("東京 aa", "東京 aa")]
        {
            for len in 1..5 {
                let mut filter = StopStrings::new(&stops);
                let mut given = String::new();
                let is_stopped = text.chars().collect::<Vec<_>>().chunks(len).any(|piece| {
                    let (safe, is_stopped) = filter.push(&String::from_iter(piece), "");
                    given += &safe;
                    is_stopped
                });
                assert_eq!(
                    (given + &filter.held(), is_stopped),
                    (expected.into(), expected != text)
                );
            }
        }
    }
}
