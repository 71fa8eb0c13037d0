//! Finds the array that is named like another, but for another layer.

use std::collections::HashMap;

use itertools::Itertools;

pub struct Patterns {
    /// Each name's text without its numbers, and the numbers.
    names: Vec<(String, Vec<usize>)>,
    /// The arrays by that text, the place of a number in it, and that number.
    index: HashMap<(String, usize, usize), Vec<usize>>,
    /// The largest number in each place.
    largest: HashMap<(String, usize), usize>,
    layers: usize,
    first_layer: usize,
}

/// A name's runs of digits, and the text between them.
pub fn runs(name: &str) -> Vec<String> {
    let runs = name.chars().chunk_by(char::is_ascii_digit);
    runs.into_iter().map(|(_, run)| run.collect()).collect()
}

impl Patterns {
    pub fn new<'a>(names: impl Iterator<Item = &'a str>, layers: usize) -> Self {
        let split = |name| {
            let runs = runs(name);
            let text = runs.iter().map(|run| if run.parse::<usize>().is_ok() { "#" } else { run });
            (
                text.collect::<String>(),
                runs.iter().filter_map(|it| it.parse::<usize>().ok()).collect_vec(),
            )
        };
        let names = names.map(split).collect_vec();
        let (mut index, mut largest) = (HashMap::<_, Vec<_>>::new(), HashMap::new());
        for (array, (text, numbers)) in names.iter().enumerate() {
            for (place, &number) in numbers.iter().enumerate() {
                index.entry((text.clone(), place, number)).or_default().push(array);
                let most = largest.entry((text.clone(), place)).or_insert(number);
                *most = number.max(*most);
            }
        }
        Self { names, index, largest, layers, first_layer: 0 }
    }

    /// Learns from arrays whose layers are known whether the dump counts layers from 0 or from 1.
    pub fn learn_first_layer(&mut self, known: &[(usize, usize)]) {
        let fitting = |first| {
            self.first_layer = first;
            (known.iter().filter(|&&(array, layer)| self.mentions(array, layer)).count(), 1 - first)
        };
        let [from_0, from_1] = [0, 1].map(fitting);
        self.first_layer = usize::from(from_1 > from_0);
    }

    /// The places in an array's name that could give this layer.
    fn places(&self, array: usize, layer: usize) -> impl Iterator<Item = usize> {
        let (text, numbers) = &self.names[array];
        (0..numbers.len()).filter(move |&place| {
            numbers[place] == layer + self.first_layer
                && self.largest[&(text.clone(), place)] < self.layers + self.first_layer
        })
    }

    pub fn mentions(&self, array: usize, layer: usize) -> bool {
        self.places(array, layer).next().is_some()
    }

    /// The arrays that are to the layer `to` what this one is to `from`.
    pub fn counterparts(&self, array: usize, from: usize, to: usize) -> Vec<usize> {
        let (text, numbers) = &self.names[array];
        let counterpart = |place: usize| {
            let found = self.index.get(&(text.clone(), place, to + self.first_layer))?;
            let mut wanted = numbers.clone();
            wanted[place] = to + self.first_layer;
            // Other numbers may differ too, as when names begin with a counter.
            let same = found.iter().find(|&&other| self.names[other].1 == wanted);
            same.or(found.iter().exactly_one().ok()).copied()
        };
        self.places(array, from).filter_map(counterpart).unique().collect()
    }
}
