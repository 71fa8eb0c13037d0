//! A value on each axis, and the lists that such values are drawn from.

use std::collections::HashMap;
use std::sync::LazyLock;

use anyhow::{Result, anyhow};
use itertools::Itertools;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tokscope_cluster::Layout;
use tokscope_engine::{Device, EngineOptions};

use super::axes::{AXES, Axis, DEVICE, PIPELINE, TENSOR};

/// The values to sweep, by each axis's `plan_key`. An absent or empty list stands for the default.
pub type AxisLists = HashMap<&'static str, Vec<String>>;

/// One cell's values, in the order of [`AXES`]. A stored row lacks those of axes that came later,
/// and another engine's row may lack all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Variant([Option<String>; AXES.len()]);

impl Variant {
    /// Every combination of the lists' values.
    pub fn all(lists: &AxisLists, exact: bool) -> impl Iterator<Item = Self> {
        let values_of = move |axis: &Axis| match lists.get(axis.plan_key) {
            Some(list) if !list.is_empty() => list.iter().unique().cloned().collect(),
            _ => vec![(axis.default)(exact).to_owned()],
        };
        let combinations = AXES.iter().map(values_of).multi_cartesian_product();
        combinations.map(|values| Self(std::array::from_fn(|index| Some(values[index].clone()))))
    }

    pub fn values(&self) -> impl Iterator<Item = (&'static Axis, &str)> {
        AXES.iter().zip(&self.0).filter_map(|(axis, value)| Some((axis, value.as_deref()?)))
    }

    pub fn get(&self, wanted: &Axis) -> Option<&str> {
        self.values().find(|(axis, _)| axis.name == wanted.name).map(|(_, value)| value)
    }

    /// The values that had to be asked for.
    pub fn non_default(&self, exact: bool) -> impl Iterator<Item = (&'static Axis, &str)> {
        self.values().filter(move |(axis, value)| *value != (axis.default)(exact))
    }

    pub fn non_default_on(&self, axis: &Axis, exact: bool) -> Option<&str> {
        self.get(axis).filter(|value| *value != (axis.default)(exact))
    }

    /// To follow a name, as in ", tq4 cache". It is empty for the defaults.
    pub fn label(&self, exact: bool) -> String {
        self.non_default(exact).map(|(axis, value)| format!(", {value} {}", axis.noun)).collect()
    }

    /// To follow other flags, as in " --kv-type tq4". It is empty for the defaults.
    pub fn flags(&self, exact: bool) -> String {
        let flag = |(axis, value): (&Axis, _)| {
            format!(" --{} {}", axis.flag, crate::console::shell_word(value))
        };
        self.non_default(exact).map(flag).collect()
    }

    pub fn applied_to(&self, mut options: EngineOptions) -> Result<EngineOptions> {
        self.values().try_for_each(|(axis, value)| (axis.apply)(value, &mut options))?;
        Ok(options)
    }

    pub fn device(&self) -> Device {
        self.get(&DEVICE).and_then(|name| name.parse().ok()).unwrap_or_default()
    }

    pub fn layout(&self) -> Layout {
        let count =
            |axis| self.get(axis).and_then(|it| it.parse::<u16>().ok()).map_or(1, usize::from);
        Layout::new(count(&PIPELINE), count(&TENSOR))
    }

    pub fn has_ranks(&self) -> bool {
        self.layout().ranks() > 1
    }

    /// The same in one process on the CPU.
    pub fn on_cpu(&self) -> Self {
        let mut values = self.0.clone();
        let names = [DEVICE.name, PIPELINE.name, TENSOR.name];
        let places = AXES.iter().zip(&mut values).filter(|(axis, _)| names.contains(&axis.name));
        places.for_each(|(axis, value)| *value = Some((axis.default)(false).into()));
        Self(values)
    }

    pub fn is_lossy(&self) -> bool {
        self.values().any(|(axis, value)| (axis.is_lossy)(value))
    }

    /// llama-bench's flags for the same settings. Exact mode is compared with the peer's defaults.
    pub fn peer_flags(&self, exact: bool, lacks: impl Fn(&str) -> bool) -> Result<Vec<&str>> {
        let flags = self.non_default(exact).map(|(axis, value)| {
            let flags = (axis.peer_flags)(value).filter(|flags| !lacks(flags[0]));
            flags.ok_or_else(|| anyhow!("has no {value} {}", axis.noun))
        });
        flags.flatten_ok().collect()
    }
}

/// A field for every axis, so that all rows have the same columns.
impl Serialize for Variant {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(AXES.iter().map(|axis| axis.name).zip(&self.0))
    }
}

/// For use under `#[serde(flatten)]`, which hands over only the fields that are named here.
impl<'de> Deserialize<'de> for Variant {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        static NAMES: LazyLock<Vec<&str>> =
            LazyLock::new(|| AXES.iter().map(|it| it.name).collect());
        from.deserialize_struct("Variant", &NAMES, Self::default())
    }
}

impl<'de> Visitor<'de> for Variant {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a text for each axis")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = fields.next_entry::<String, Option<String>>()? {
            if let Some(index) = AXES.iter().position(|axis| axis.name == name) {
                self.0[index] = value;
            }
        }
        Ok(self)
    }
}
