//! A flag for each axis of a sweep.

use clap::{Arg, ArgAction, ArgMatches, Command};

use crate::bench::axes::AXES;
use crate::bench::variant::AxisLists;

/// Holds the lists of the flags that were given.
#[derive(Default)]
pub struct AxisFlags(pub AxisLists);

impl clap::Args for AxisFlags {
    fn augment_args(command: Command) -> Command {
        command.args(AXES.iter().map(|axis| {
            Arg::new(axis.plan_key)
                .long(axis.flag)
                .value_name(axis.value_name)
                .help(axis.help)
                .action(ArgAction::Append)
                .value_delimiter(',')
                .value_parser(axis.parse)
                // A running server has its own settings.
                .conflicts_with("urls")
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for AxisFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Self::default();
        flags.update_from_arg_matches(matches).map(|()| flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for axis in AXES {
            if let Some(values) = matches.get_many::<String>(axis.plan_key) {
                self.0.insert(axis.plan_key, values.cloned().collect());
            }
        }
        Ok(())
    }
}
