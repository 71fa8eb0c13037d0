//! Lines llama-bench's own rows up with ours for the same file, and compares their speeds.

use std::collections::HashMap;

use itertools::Itertools;

use super::axes::KV_TYPE;
use super::configurations::short_name;
use super::results::{OURS, Phase, Row};

fn file_name(row: &Row) -> &str {
    short_name(row.origin.model_file.as_deref().unwrap_or(&row.model))
}

/// A file keeps these when it is renamed, or made again by `quantize`.
fn contents(row: &Row) -> Option<(&str, usize, usize)> {
    Some((&row.quant, row.origin.parameters?, row.origin.weight_bytes?))
}

/// Gives each imported row our names for its file and its board.
pub fn line_up(rows: &mut [Row]) {
    if !rows.iter().any(Row::is_imported) {
        return;
    }
    // They are worked out again, and would keep a repeated row from being known as one.
    for Row { figures, .. } in rows.iter_mut().filter(|row| row.is_imported()) {
        [figures.peer_ratio, figures.peer_ratio_low, figures.peer_ratio_high] = [None; 3];
    }
    let ours = rows.iter().filter(|row| row.engine == OURS);
    let ours = ours.unique_by(|row| (&row.board, &row.model, &row.quant)).collect_vec();
    let by_name = ours.iter().copied().into_group_map_by(|row| file_name(row));
    let by_contents = ours.iter().copied().into_group_map_by(|row| contents(row));
    let names_for = |row: &Row| {
        let sizes_agree = |ours: &&&Row| {
            ours.origin.weight_bytes.zip(row.origin.weight_bytes).is_none_or(|(a, b)| a == b)
        };
        let mut same =
            by_name.get(file_name(row)).into_iter().flatten().filter(sizes_agree).collect_vec();
        if same.is_empty() && contents(row).is_some() {
            same.extend(by_contents.get(&contents(row)).into_iter().flatten());
        }
        let (model, quant) = same.iter().map(|it| (&it.model, &it.quant)).all_equal_value().ok()?;
        let cpu = row.origin.machine.as_ref();
        let on_its_cpu = same.iter().filter(|it| {
            cpu.zip(it.origin.machine.as_ref()).is_some_and(|(cpu, ours)| ours.starts_with(cpu))
        });
        Some((model, quant, on_its_cpu.map(|it| &it.board).all_equal_value().ok()))
    };
    let mut known = HashMap::new();
    let mut renamed = Vec::new();
    for (index, row) in rows.iter().enumerate().filter(|(_, row)| row.is_imported()) {
        let key = (file_name(row), row.origin.weight_bytes, contents(row), &row.origin.machine);
        let Some((model, quant, board)) = *known.entry(key).or_insert_with(|| names_for(row))
        else {
            continue;
        };
        // Without --board, its board goes by the name of the CPU.
        let board =
            board.filter(|_| row.origin.machine.as_ref() == Some(&row.board)).unwrap_or(&row.board);
        renamed.push((index, [board, model, quant].map(String::clone)));
    }
    for (index, names) in renamed {
        let row = &mut rows[index];
        row.origin.model_file = Some(file_name(row).into());
        [row.board, row.model, row.quant] = names;
    }
}

/// The board, the file, the type of cache, the work, and whether a GPU did it.
pub type Work<'a> = ([&'a str; 4], Phase, [usize; 3], bool);

pub fn work(row: &Row) -> Work<'_> {
    let flag = |name| row.kernels.split(' ').skip_while(|word| *word != name).nth(1);
    let cache = match (row.is_imported(), flag("-ctk"), flag("-ctv")) {
        (false, ..) => row.variant.get(&KV_TYPE).unwrap_or("f16"),
        (true, keys, values) if keys == values => keys.unwrap_or("f16"),
        (true, ..) => "mixed",
    };
    let (names, counts) =
        ([&*row.board, &row.model, &row.quant, cache], [row.threads, row.tokens, row.depth]);
    (names, row.phase, counts, row.origin.gpu.is_some())
}

/// For each piece of work, the index of our latest row. Of two kernel sets the faster counts.
pub fn counterparts<'a>(
    rows: impl Iterator<Item = &'a Row>,
) -> HashMap<Work<'a>, (usize, &'a Row)> {
    let ours = rows
        .enumerate()
        .filter(|(_, row)| row.engine == OURS && row.is_plain() && row.speed().is_some())
        .filter(|(_, row)| !row.variant.has_ranks());
    ours.into_grouping_map_by(|(_, row)| work(row)).reduce(|kept, _, next| {
        let is_better = match kept.1.origin.binary_hash == next.1.origin.binary_hash {
            true => next.1.speed() > kept.1.speed(),
            false => next.1.origin.time() >= kept.1.origin.time(),
        };
        if is_better { next } else { kept }
    })
}

/// The runs were separate, so the interval spans the least and the most that theirs allow.
pub fn compare(rows: &mut [Row]) {
    if !rows.iter().any(Row::is_imported) {
        return;
    }
    let ours = counterparts(rows.iter());
    let imported = rows.iter().enumerate().filter(|(_, row)| row.is_imported());
    let ratios = imported.filter_map(|(index, row)| {
        let &(at, ours) = ours.get(&work(row))?;
        let ((low, high), (their_low, their_high)) = (ours.interval()?, row.interval()?);
        let highest = high / their_low.max(their_high / 1e3);
        Some((index, at, [ours.speed()? / row.speed()?, low / their_high, highest]))
    });
    // Backwards, so that our row is left with the first one's ratio.
    for (index, at, ratios) in ratios.collect_vec().into_iter().rev() {
        let theirs = &mut rows[index].figures;
        [theirs.peer_ratio, theirs.peer_ratio_low, theirs.peer_ratio_high] = ratios.map(Some);
        let took_turns =
            rows.get(at + 1).is_some_and(|next| next.engine != OURS && !next.is_imported());
        if !took_turns {
            let ours = &mut rows[at].figures;
            [ours.ratio, ours.ratio_low, ours.ratio_high] = ratios.map(Some);
        }
    }
}

/// Why some imported rows have no ratio, if there were rows of ours to compare them with.
pub fn why_unmatched(rows: &[Row]) -> Option<String> {
    let ours = || rows.iter().filter(|row| row.engine == OURS);
    let mut alone = rows.iter().filter(|row| row.is_imported() && row.figures.peer_ratio.is_none());
    let (first, any) = (alone.next()?, ours().next()?);
    let same_file = ours().filter(|row| row.model == first.model).collect_vec();
    let Row { board, threads, phase, tokens, depth, .. } = first;
    let reason = match same_file.first() {
        None => format!("no sweep ran {}", file_name(first)),
        Some(_) if same_file.iter().any(|row| row.board == *board) => format!(
            "no sweep has its {phase} of {tokens} tokens at depth {depth} with -t {threads} and its type of cache and of device"
        ),
        Some(_) => format!("they ran on {board:?}; if that is {0:?}, add --board {0:?}", any.board),
    };
    Some(format!("{} of llama-bench's rows have no ratio with ours: {reason}", 1 + alone.count()))
}
